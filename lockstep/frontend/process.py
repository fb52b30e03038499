"""The front end's life: it serves HTTP or answers one prompt, for as long as rank 0 is there."""

import asyncio
import os
import signal
import socket
import sys
from pathlib import Path

import structlog
import uvicorn

from lockstep.frontend.app import build_app
from lockstep.frontend.engine import Engine
from lockstep.frontend.errors import ApiError
from lockstep.frontend.generation import Generator
from lockstep.frontend.metrics import Metrics
from lockstep.frontend.schema import Parameters
from lockstep.frontend.tokenizer import Tokenizer
from lockstep.jobs import Answer, Briefing
from ranks.messages import Goodbye, Hello
from scheduler.request import Code, Failure

log = structlog.get_logger()

FLUSH_SECONDS = 2


async def serve(generator: Generator, model: str, listener: socket.socket) -> int:
    config = uvicorn.Config(
        build_app(generator, model),
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=FLUSH_SECONDS,
    )
    server = uvicorn.Server(config)
    host, port = listener.getsockname()[:2]

    async def follow_engine() -> None:
        await generator.engine.closed.wait()
        server.should_exit = True

    async def announce() -> None:
        await generator.engine.ready.wait()
        log.info(
            "serving", model=model, url=f"http://{f'[{host}]' if ':' in host else host}:{port}"
        )

    tasks = [asyncio.create_task(follow_engine()), asyncio.create_task(announce())]
    await server.serve([listener])
    for task in tasks:
        task.cancel()
    return 0


async def answer(generator: Generator, job: Answer) -> int:
    engine, tokenizer = generator.engine, generator.tokenizer
    waits = [asyncio.create_task(event.wait()) for event in (engine.ready, engine.closed)]
    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    if not engine.ready.is_set():
        return 1
    status = 0
    try:
        message = {"role": "user", "content": job.prompt}
        prompt = await (
            tokenizer.encode(job.prompt) if job.raw else tokenizer.encode_chat([message])
        )
        parameters = Parameters(temperature=job.temperature, seed=job.seed)
        async for piece in generator.pieces("generate", prompt, job.max_tokens, parameters):
            os.write(1, (piece.text + "\n" * bool(piece.finish)).encode())
    except ApiError as error:
        log.error(f"no answer: {error}", code=error.code)
        status = 1
    except BrokenPipeError:
        pass
    engine.send(Goodbye())
    await engine.closed.wait()
    return status


async def main(briefing: Briefing) -> int:
    rank0, loop = os.getppid(), asyncio.get_running_loop()
    engine = Engine(briefing.address, briefing.step_timeout)
    tasks = [asyncio.create_task(engine.listen()), asyncio.create_task(engine.watch())]

    def on_pipe_closed() -> None:
        loop.remove_reader(sys.stdin)
        engine.close(Failure(Code.UNAVAILABLE, "The server has stopped: rank 0 exited."))

    loop.add_reader(sys.stdin, on_pipe_closed)
    try:
        tokenizer = Tokenizer(Path(briefing.folder))
    except Exception as error:  # Tokenizers raises the bare Exception.
        engine.send(Hello(f"Cannot load the tokenizer in {briefing.folder}: {error}"))
        await engine.closed.wait()
        return 1
    engine.send(Hello())
    generator = Generator(engine, tokenizer, Metrics(engine, briefing.model))
    if isinstance(briefing.job, Answer):
        status = await answer(generator, briefing.job)
    else:
        status = await serve(generator, briefing.model, socket.socket(fileno=briefing.listener))
    for task in tasks:
        task.cancel()
    if engine.rank0_frozen and os.getppid() == rank0:
        os.kill(rank0, signal.SIGKILL)
    return status
