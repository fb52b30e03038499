"""The front end's main function. It runs one task: a server, an `LLM`, a prompt or a job."""

import asyncio
import gc
import os
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import msgspec
import structlog

from lockstep.config import BatchTask, ClientTask, FrontendArgs, PromptTask, ServeTask, VerifyTask
from lockstep.frontend.batch.job import run_batch
from lockstep.frontend.batch.output_file import OutputFile
from lockstep.frontend.client_connection import ClientConnection
from lockstep.frontend.engine_client import EngineClient
from lockstep.frontend.errors import ApiError
from lockstep.frontend.heartbeat import HeartbeatClient
from lockstep.frontend.http.server import HttpServer
from lockstep.frontend.receipts.job import run_verify
from lockstep.frontend.served_model import ServedModel
from lockstep.frontend.service import CHAT, COMPLETIONS, Service
from lockstep.ranks.leader.protocol import FrontendReady
from lockstep.ranks.tokenizer_info import TokenizerInfo

log = structlog.get_logger()

# Once the server has stopped, the last errors get this long to reach the clients.
FLUSH_SECONDS = 2
POLL_SECONDS = 0.05
YOUNG_OBJECTS = 50_000


async def serve(service: Service, task: ServeTask, listener: socket.socket) -> int:
    """Answer HTTP requests until the server has drained or stopped. Returns the exit status."""
    engine = service.engine
    server = HttpServer(service, task.keys)
    serving = asyncio.create_task(server.serve([listener]))
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if await engine.state.until_ready():
        log.info("serving", model=service.model.names[0], url=url)
    # The port stays open during a drain, so that new clients are told why they are refused.
    await engine.state.until_stopping()
    while server.server_state.tasks and not engine.state.is_closed:
        await asyncio.sleep(POLL_SECONDS)
    server.should_exit = True
    # uvicorn finishes only when even a slow client has received all of its answer.
    while not (serving.done() or engine.state.is_closed):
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
    return await work() if await engine.state.until_ready() else 1


def _prepare_task(args: FrontendArgs, service: Service) -> Awaitable[int]:
    """Return the job's task, which gives the exit status when it is awaited."""
    match task := args.job.task:
        case ServeTask():
            return serve(service, task, socket.socket(fileno=args.task_fd))
        case ClientTask():
            return ClientConnection(service).run(socket.socket(fileno=args.task_fd))
        case PromptTask():
            return _after_startup(service.engine, partial(answer_prompt, service, task))
        case BatchTask():
            output = OutputFile(task.output_path, task.input_path, task.checkpoint)
            work = partial(run_batch, service, task, output)
            return _after_startup(service.engine, work)
        case VerifyTask():
            return _after_startup(service.engine, partial(run_verify, service, task))


async def main(args: FrontendArgs) -> None:
    """Run the task, and wait for the supervisor's stop."""
    engine = EngineClient()
    supervisor = HeartbeatClient(engine, args)
    # If a background task fails this process exits, and the supervisor then stops the server.
    async with asyncio.TaskGroup() as group:
        heartbeats = group.create_task(supervisor.run())
        background = [group.create_task(engine.link.receive_forever())]
        if (folder := await supervisor.model_folder) and (begun := _begin(args, engine, folder)):
            service, task = begun
            background.append(group.create_task(service.controller.follow_ranks()))
            status = await task
            if not heartbeats.done():  # After a fault, an orderly shutdown would hide its cause.
                engine.shut_down(status)
        await heartbeats
        for each in background:
            each.cancel()


def tune_collector() -> None:
    """Keep collections from walking the libraries' objects, or each step's short-lived outputs."""
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)


def _begin(
    args: FrontendArgs, engine: EngineClient, folder: str
) -> tuple[Service, Awaitable[int]] | None:
    """Load the tokenizer, and report to rank 0. Returns None if that is the report of an error."""
    config, action = args.job.frontend, f"load the tokenizer and defaults in {folder}"
    try:
        model = ServedModel(Path(folder), config)
        action = "begin the job"
        service = Service(engine, model, config)
        task = _prepare_task(args, service)
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        engine.introduce(FrontendReady(error=f"Cannot {action}: {error}"))
        return None
    eos_tokens = sorted(model.eos_tokens)
    info = TokenizerInfo(model.tokenizer.to_json(), eos_tokens, model.sentence_end_tokens)
    tune_collector()
    engine.introduce(FrontendReady(tokenizer=info, digests=model.digests))
    return service, task
