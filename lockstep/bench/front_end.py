"""The `front-end` suite: how many tokens a second one front end can stream, and at what cost."""

import asyncio
import gc
import multiprocessing
import resource
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.synchronize import Event
from pathlib import Path

import psutil
import uvloop
from msgspec.structs import replace

from lockstep import logs
from lockstep.bench.client import GREEDY, OPENINGS, TIMEOUT_SECONDS, BenchError
from lockstep.bench.context import BenchContext
from lockstep.bench.many_streams import stream_all
from lockstep.bench.report import Row, Table
from lockstep.bench.server import BASELINE_FLAGS, ON_CPU, WORKLOAD_CONTEXT, run_server
from lockstep.bench.shapes import TINY_SHAPES
from lockstep.bench.synthetic import write_random
from lockstep.bench.trials import Trials, interleaved
from lockstep.bench.vllm import run_vllm
from lockstep.config import FrontendConfig, Keys
from lockstep.frontend.engine_client import EngineClient
from lockstep.frontend.http.server import HttpServer
from lockstep.frontend.main import tune_collector
from lockstep.frontend.served_model import ServedModel
from lockstep.frontend.service import CHAT, COMPLETIONS, Service
from lockstep.frontend.text.tokenizer import Tokenizer
from lockstep.model.loading import hub
from lockstep.ranks.leader.channel import FrontendChannel
from lockstep.ranks.leader.protocol import EngineReady, Started, StepUpdate, Submit
from lockstep.scheduler.config import SchedulerStats
from lockstep.scheduler.request import Outputs

# Streams, and the tokens a second that the ranks give all of them together.
LOADS = ((512, 8_000), (512, 64_000), (4096, 16_000), (4096, 64_000), (4096, 128_000))
SECONDS = 8
ONE_LAYER = TINY_SHAPES["granitemoe"] | {
    "model_type": "granitemoe", "architectures": ["GraniteMoeForCausalLM"], "num_hidden_layers": 1,
    "max_position_embeddings": WORKLOAD_CONTEXT,
}  # fmt: skip
ONE_LAYER_STREAMS, ONE_LAYER_TOKENS = 512, 256
ONE_LAYER_FLAGS = f"{BASELINE_FLAGS} {ON_CPU} --max-num-seqs {ONE_LAYER_STREAMS}"
BODY: dict[str, object] = {"messages": [{"role": "user", "content": "Tell me a story."}]}


def front_end_suite(bench: BenchContext) -> list[Table]:
    """Run the real front end in a process of its own. This one plays rank 0 and the clients."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    folder = hub.fetch_config_files(bench.model)
    text = Tokenizer(folder).encode(" ".join(OPENINGS))
    gc.freeze()
    with _front_end(folder) as (url, channel, process):
        rows = [
            measure(url, channel, process, text, streams, rate, bench.runs)
            for streams, rate in LOADS
        ]
    title = f"One front end streams chats for {SECONDS} s, from a stand-in for rank 0."
    return [Table(title, rows), _one_layer_table(bench)]


def _one_layer_table(bench: BenchContext) -> Table:
    """With so small a model, the time is that of the scheduler, the step and the front end."""
    folder = bench.stack.enter_context(tempfile.TemporaryDirectory())
    write_random(Path(folder), ONE_LAYER, fp8=False)
    # One thread for the rank leaves a core for the front end.
    urls = {"Lockstep": bench.stack.enter_context(run_server(folder, 1, 1, ONE_LAYER_FLAGS)).url}
    if bench.vllm:
        peer = run_vllm(bench.vllm, Path(folder), 1, ONE_LAYER_STREAMS)
        urls["vLLM"] = bench.stack.enter_context(peer).url
    trials: Trials = {("", name): partial(one_layer_rate, url) for name, url in urls.items()}
    interleaved(trials, 1)  # Warm up.
    rates = interleaved(trials, bench.runs)
    row: Row = {f"{name}, tokens/s": rates.get(("", name)) for name in ("Lockstep", "vLLM")}
    return Table(f"A model of one layer, with {ONE_LAYER_STREAMS} streams through HTTP.", [row])


def one_layer_rate(url: str) -> float:
    bodies: list[dict[str, object]] = [
        {"prompt": [n % 200 + 2] * 8, "max_tokens": ONE_LAYER_TOKENS, "ignore_eos": True} | GREEDY
        for n in range(ONE_LAYER_STREAMS)
    ]
    streamed = uvloop.run(stream_all(url, COMPLETIONS, bodies))
    return ONE_LAYER_STREAMS * ONE_LAYER_TOKENS / (streamed.ended - streamed.began)


def measure(
    url: str,
    channel: FrontendChannel,
    process: psutil.Process,
    text: list[int],
    streams: int,
    rate: int,
    runs: int,
) -> Row:
    steps = SECONDS * rate // streams
    tokens = steps * streams

    async def run() -> tuple[float, float, float, float]:
        clients = asyncio.create_task(stream_all(url, CHAT, [BODY] * streams))
        names: list[str] = []
        while len(names) < streams and not clients.done():
            await asyncio.sleep(0.01)
            submits = (each for each in channel.receive(0) if isinstance(each, Submit))
            names += (choice.id for each in submits for choice in each.choices)
        channel.send(Started(names, began := time.monotonic()))
        busy_before = sum(process.cpu_times()[:2])
        for step in range(1, steps + 1):
            given = [text[(step + index) % len(text)] for index in range(streams)]
            outputs = Outputs([], names, given, [0] * streams)
            if step == steps:
                outputs = Outputs([replace(each, finish_reason="length") for each in outputs])
            await asyncio.sleep(began + step * streams / rate - time.monotonic())
            channel.send(StepUpdate(outputs, SchedulerStats(), {}))
        last_step, streamed = time.monotonic(), await clients
        busy = sum(process.cpu_times()[:2]) - busy_before
        return (
            tokens / (streamed.ended - began),
            tokens / (streamed.chunks - streams),  # Each stream opens with a chunk of no tokens.
            1e6 * busy / tokens,
            streamed.ended - last_step,
        )

    columns = zip(*(uvloop.run(run()) for _ in range(runs)), strict=True)
    titles = (
        "Streamed, tokens/s",
        "Tokens in a chunk",
        "CPU for a token, µs",
        "Lag at the end, s",
    )
    row: Row = {"Streams": streams, "Offered, tokens/s": rate}
    return row | dict(zip(titles, map(list, columns), strict=True))


@contextmanager
def _front_end(folder: Path) -> Iterator[tuple[str, FrontendChannel, psutil.Process]]:
    channel, context = FrontendChannel(), multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ready = context.Event()
        process = context.Process(target=_serve, args=(folder, channel.address, listener, ready))
        process.start()
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not ready.wait(0.1):
                if not process.is_alive() or time.monotonic() > deadline:
                    raise BenchError("the front end did not start")
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            yield url, channel, psutil.Process(process.pid)
        finally:
            process.kill()
            process.join(TIMEOUT_SECONDS)
            channel.unlink()


def _serve(folder: Path, address: str, listener: socket.socket, ready: Event) -> None:
    async def main() -> None:
        config, engine = FrontendConfig(["model"]), EngineClient()
        model = ServedModel(folder, config)
        engine.limits = EngineReady(model.tokenizer.size, 8192, max(LOADS)[0])
        engine.connect(address)
        engine.note_ready()
        server = HttpServer(Service(engine, model, config), Keys())
        tune_collector()
        ready.set()
        await asyncio.gather(engine.link.receive_forever(), server.serve([listener]))

    logs.configure(logs.LogSettings(level="warning"), process="front end")
    uvloop.run(main())
