"""The front end's life: it does its one task, for as long as rank 0's sentry lets it."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import structlog
import uvicorn

from lockstep.config import Answer, BatchJob, Briefing, Serve
from lockstep.frontend.batch.files import Results
from lockstep.frontend.batch.job import run_batch
from lockstep.frontend.engine_client import Engine
from lockstep.frontend.errors import ApiError
from lockstep.frontend.heartbeat import Lifeline
from lockstep.frontend.http.app import build_app
from lockstep.frontend.served_model import Profile
from lockstep.frontend.service import CHAT, COMPLETIONS, Service
from ranks.leader.protocol import FrontendReady, Shutdown
from ranks.tokenizer_info import TokenizerInfo

log = structlog.get_logger()

FLUSH_SECONDS = 2
POLL_SECONDS = 0.05


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        return contextlib.nullcontext()  # They go to the sentry.


async def serve(service: Service, task: Serve, listener: socket.socket) -> int:
    engine = service.engine
    app = build_app(service, task.api_keys)
    server = _Server(
        uvicorn.Config(
            app, log_config=None, log_level="error", access_log=False, lifespan="off", ws="none"
        )
    )
    serving = asyncio.create_task(server.serve([listener]))
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if await engine.started():
        log.info("serving", model=service.profile.names[0], url=url)
    # The port stays open through a drain, so that newcomers are told why they are refused.
    await engine.draining.wait()
    while server.server_state.tasks and not engine.closed.is_set():
        await asyncio.sleep(POLL_SECONDS)
    server.should_exit = True
    while not (serving.done() or engine.closed.is_set()):  # A slow client gets all of its answer.
        await asyncio.sleep(POLL_SECONDS)
    await asyncio.wait([serving], timeout=FLUSH_SECONDS)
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
    return await work() if await engine.started() else 1


def _task(briefing: Briefing, service: Service) -> Awaitable[int]:
    match task := briefing.job.task:
        case Serve():
            return serve(service, task, socket.socket(fileno=briefing.listener))
        case Answer():
            return once(service.engine, partial(answer, service, task))
        case BatchJob():
            results = Results(task.output, task.input)
            return once(service.engine, partial(run_batch, service, task.input, results))


async def main(briefing: Briefing) -> None:
    engine, job = Engine(briefing.address), briefing.job
    # A helper that fails takes the process with it, and the sentry then the server.
    async with asyncio.TaskGroup() as group:
        lifeline = group.create_task(Lifeline(engine, briefing).hold())
        listening = group.create_task(engine.listen())
        doing = f"load the tokenizer and defaults in {briefing.folder}"
        try:
            profile = Profile(Path(briefing.folder), job.habits)
            doing = "begin the job"
            task = _task(briefing, Service(engine, profile, isinstance(job.task, Serve)))
        except Exception as error:  # Tokenizers raises the bare Exception.
            engine.send(FrontendReady(f"Cannot {doing}: {error}"))
        else:
            ends = sorted(profile.eos_tokens)
            engine.send(
                FrontendReady(
                    tokenizer=TokenizerInfo(
                        profile.tokenizer.to_json(), ends, profile.sentence_end_tokens
                    )
                )
            )
            engine.send(Shutdown(await task))
        await lifeline
        listening.cancel()
