"""The front end's main function, which runs one task: a server, a prompt or a batch job."""

import asyncio
import contextlib
import gc
import os
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import structlog
import uvicorn

from lockstep.config import BatchTask, FrontendArgs, PromptTask, ServeTask
from lockstep.frontend.batch.job import run_batch
from lockstep.frontend.batch.output_file import OutputFile
from lockstep.frontend.engine_client import EngineClient
from lockstep.frontend.errors import ApiError
from lockstep.frontend.heartbeat import HeartbeatClient
from lockstep.frontend.http.app import build_app
from lockstep.frontend.served_model import ServedModel
from lockstep.frontend.service import CHAT, COMPLETIONS, Service
from ranks.leader.protocol import FrontendReady, Shutdown
from ranks.tokenizer_info import TokenizerInfo

log = structlog.get_logger()

# Once the server has stopped, the last errors get this long to reach the clients.
FLUSH_SECONDS = 2
POLL_SECONDS = 0.05


class _Server(uvicorn.Server):
    """A uvicorn server that leaves signals alone, since the monitor decides what they mean."""

    def capture_signals(self) -> Any:
        return contextlib.nullcontext()


async def serve(service: Service, task: ServeTask, listener: socket.socket) -> int:
    """Answer HTTP requests until the server has drained or stopped. Returns the exit status."""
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
    if await engine.wait_for_startup():
        log.info("serving", model=service.model.names[0], url=url)
    # The port stays open during a drain, so that new clients are told why they are refused.
    await engine.draining.wait()
    while server.server_state.tasks and not engine.closed.is_set():
        await asyncio.sleep(POLL_SECONDS)
    server.should_exit = True
    # uvicorn finishes only when even a slow client has received all of its answer.
    while not (serving.done() or engine.closed.is_set()):
        await asyncio.sleep(POLL_SECONDS)
    await asyncio.wait([serving], timeout=FLUSH_SECONDS)
    return 0


async def answer_prompt(service: Service, task: PromptTask) -> int:
    """Stream one answer to standard output, and its reasoning to standard error."""
    fields: dict[str, object] = {
        "max_tokens": task.max_tokens,
        "temperature": task.temperature,
        "seed": task.seed,
        "stream": True,
    }
    try:
        if task.raw:
            tokens = service.model.tokenizer.encode(task.prompt, add_special=True)
            tokens_left = max(service.engine.limits.max_seq_len - len(tokens), 1)
            fields |= {"prompt": tokens, "max_tokens": task.max_tokens or tokens_left}
        else:
            fields |= {"messages": [{"role": "user", "content": task.prompt}]}
        reply = await service.prepare(
            COMPLETIONS if task.raw else CHAT, msgspec.json.encode(fields)
        )
        async for delta in service.stream(reply.generation):
            text = delta.text + "\n" if delta.finish_reason else delta.text
            os.write(2, delta.reasoning.encode())
            os.write(1, text.encode())
    except ApiError as error:
        log.error(f"no answer: {error}", code=error.code)
        return 1
    except BrokenPipeError:
        pass
    return 0


async def _after_startup(engine: EngineClient, work: Callable[[], Awaitable[int]]) -> int:
    return await work() if await engine.wait_for_startup() else 1


def _prepare_task(args: FrontendArgs, service: Service) -> Awaitable[int]:
    """Return the job's task, which gives the exit status when it is awaited."""
    match task := args.job.task:
        case ServeTask():
            return serve(service, task, socket.socket(fileno=args.http_fd))
        case PromptTask():
            return _after_startup(service.engine, partial(answer_prompt, service, task))
        case BatchTask():
            output = OutputFile(task.output_path, task.input_path, task.checkpoint)
            work = partial(run_batch, service, task, output)
            return _after_startup(service.engine, work)


async def main(args: FrontendArgs) -> None:
    """Load the tokenizer, report to rank 0, run the task, and wait for the monitor's stop."""
    engine, job = EngineClient(args.channel_address), args.job
    # If a background task fails this process exits, and the monitor then stops the server.
    async with asyncio.TaskGroup() as group:
        heartbeats = group.create_task(HeartbeatClient(engine, args).run())
        receiving = group.create_task(engine.receive_loop())
        action = f"load the tokenizer and defaults in {args.model_folder}"
        try:
            model = ServedModel(Path(args.model_folder), job.frontend)
            action = "begin the job"
            service = Service(engine, model, job.frontend)
            task = _prepare_task(args, service)
        except Exception as error:  # The tokenizers library raises plain `Exception`.
            engine.send(FrontendReady(error=f"Cannot {action}: {error}"))
        else:
            eos_tokens = sorted(model.eos_tokens)
            info = TokenizerInfo(model.tokenizer.to_json(), eos_tokens, model.sentence_end_tokens)
            gc.freeze()  # Collections would walk the libraries' objects, and hold up the streams.
            engine.send(FrontendReady(tokenizer=info))
            engine.send(Shutdown(await task))
        await heartbeats
        receiving.cancel()
