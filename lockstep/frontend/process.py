"""The front end's life: it does its one task, for as long as rank 0 is there."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import structlog
import uvicorn

from lockstep.frontend.app import build_app
from lockstep.frontend.batch import run_batch
from lockstep.frontend.batchfiles import Results
from lockstep.frontend.engine import Engine
from lockstep.frontend.errors import ApiError
from lockstep.frontend.profile import Profile
from lockstep.frontend.service import CHAT, COMPLETIONS, Service
from lockstep.jobs import Answer, BatchJob, Briefing, Serve
from ranks.messages import Goodbye, Hello
from scheduler.request import Code, Failure

log = structlog.get_logger()

FLUSH_SECONDS = 2


async def serve(service: Service, task: Serve, listener: socket.socket) -> int:
    config = uvicorn.Config(
        build_app(service, task.api_keys),
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=FLUSH_SECONDS,
    )
    server = uvicorn.Server(config)
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def follow_engine() -> None:
        if await service.engine.started():
            log.info("serving", model=service.profile.names[0], url=url)
        await service.engine.closed.wait()
        server.should_exit = True

    following = asyncio.create_task(follow_engine())
    await server.serve([listener])
    following.cancel()
    return 0


async def answer(service: Service, task: Answer) -> int:
    fields = {
        "max_tokens": task.max_tokens,
        "temperature": task.temperature,
        "seed": task.seed,
        "stream": True,
    }
    try:
        if task.raw:
            tokens = await service.profile.tokenizer.encode(task.prompt)
            room = max(service.engine.limits.max_seq_len - len(tokens), 1)
            raw = {"prompt": tokens, "max_tokens": task.max_tokens or room}
            reply = await service.prepare(COMPLETIONS, fields | raw)
        else:
            chat = {"messages": [{"role": "user", "content": task.prompt}]}
            reply = await service.prepare(CHAT, fields | chat)
        async for delta in service.deltas(reply):
            os.write(2, delta.reasoning.encode())
            os.write(1, (delta.text + "\n" * bool(delta.finish)).encode())
    except ApiError as error:
        log.error(f"no answer: {error}", code=error.code)
        return 1
    except BrokenPipeError:
        pass
    return 0


async def once(engine: Engine, work: Callable[[], Awaitable[int]]) -> int:
    """Do `work` when the ranks are ready, then let them go."""
    status = await work() if await engine.started() else 1
    engine.send(Goodbye())
    await engine.closed.wait()
    return status


def _task(briefing: Briefing, service: Service) -> Awaitable[int]:
    match task := briefing.job.task:
        case Serve():
            return serve(service, task, socket.socket(fileno=briefing.listener))
        case Answer():
            return once(service.engine, partial(answer, service, task))
        case BatchJob():
            results = Results(task.output, task.input)
            return once(service.engine, partial(run_batch, service, task.input, results))


async def main(briefing: Briefing) -> int:
    rank0, loop, job = os.getppid(), asyncio.get_running_loop(), briefing.job
    engine = Engine(briefing.address, briefing.step_timeout)
    helpers = [asyncio.create_task(engine.listen()), asyncio.create_task(engine.watch())]

    def on_pipe_closed() -> None:
        loop.remove_reader(sys.stdin)
        engine.close(Failure(Code.UNAVAILABLE, "The server has stopped: rank 0 exited."))

    loop.add_reader(sys.stdin, on_pipe_closed)
    doing = f"load the tokenizer and defaults in {briefing.folder}"
    try:
        profile = Profile(Path(briefing.folder), job.habits)
        doing = "begin the job"
        task = _task(briefing, Service(engine, profile, isinstance(job.task, Serve)))
    except Exception as error:  # Tokenizers raises the bare Exception.
        engine.send(Hello(f"Cannot {doing}: {error}"))
        await engine.closed.wait()
        return 1
    engine.send(Hello("", profile.tokenizer.to_json(), sorted(profile.eos_tokens), profile.enders))
    status = await task
    for helper in helpers:
        helper.cancel()
    if engine.rank0_frozen and os.getppid() == rank0:
        os.kill(rank0, signal.SIGKILL)
    return status
