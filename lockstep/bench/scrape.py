"""The `scrape` suite: how long a request for /metrics holds up a stream."""

import asyncio
import gc
import statistics
import tempfile
import time
from bisect import bisect
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from lockstep.bench.client import BenchError, Client
from lockstep.bench.context import BenchContext
from lockstep.bench.report import Row, Table
from lockstep.bench.server import BASELINE_FLAGS, ON_CPU, run_server
from lockstep.bench.shapes import TINY_SHAPES
from lockstep.bench.synthetic import write_random
from lockstep.frontend.control.controller import Controller
from lockstep.frontend.engine_client import EngineClient
from lockstep.frontend.metrics import Metrics
from lockstep.ranks.leader.protocol import ExpertLoad

LAYERS, EXPERTS = 58, 256  # DeepSeek-V3's.
# The layers are so narrow that a step takes a few milliseconds.
# Granite stores a layer's experts together, which makes so many quick to write.
SHAPE = TINY_SHAPES["granitemoe"] | {
    "model_type": "granitemoe", "num_hidden_layers": LAYERS, "num_local_experts": EXPERTS,
    "hidden_size": 32, "intermediate_size": 32, "num_experts_per_tok": 1, "num_attention_heads": 2,
    "max_position_embeddings": 2048,
}  # fmt: skip
STREAM_TOKENS = 2000
PAUSE_SECONDS = 0.02
NEARBY_GAPS = 50
RENDERS_PER_RUN = 20

Span = tuple[float, float]  # When something began, and when it ended.


def scrape_suite(bench: BenchContext) -> list[Table]:
    """Stream tokens while another client scrapes again and again, and time the gaps."""
    folder = bench.stack.enter_context(tempfile.TemporaryDirectory())
    write_random(Path(folder), SHAPE, fp8=False)
    gc.freeze()  # A walk over torch's objects in this process would look like a held-up stream.
    rows = []
    for flag in ("--expert-metrics", "--no-expert-metrics"):
        # One thread for the rank leaves a core for the front end.
        with run_server(folder, 1, 1, f"{BASELINE_FLAGS} {ON_CPU} {flag}") as server:
            rows.append({"Server": flag} | _measure(Client(server.url), bench.runs))
    title = (
        "How much longer than usual the longest gap between two tokens is, during a scrape and "
        "for as long between scrapes."
    )
    turns = asyncio.run(_longest_turns(RENDERS_PER_RUN * bench.runs))
    turn_title = "The most CPU time for which building the text keeps the event loop at once."
    return [Table(title, rows), Table(turn_title, [{"Longest turn, ms": turns}])]


async def _longest_turns(renders: int) -> list[float]:
    """Build the text in this process, and count CPU time, which other processes cannot add to."""
    engine = EngineClient()
    engine.expert_load = ExpertLoad([[10**9] * EXPERTS] * LAYERS)
    metrics, longest = Metrics(engine, Controller(engine, False), "model", expert_metrics=True), []
    for _ in range(renders):
        rendering, times = asyncio.create_task(metrics.render()), [time.thread_time()]
        while not rendering.done():
            await asyncio.sleep(0)
            times.append(time.thread_time())
        await rendering
        longest.append(1000 * max(second - first for first, second in pairwise(times)))
    return longest


def _measure(client: Client, runs: int) -> Row:
    client.token_times(STREAM_TOKENS)  # The experts' series appear with the first request.
    scrapes: list[Span] = []
    controls: list[Span] = []  # As long as the scrapes, and between them.
    arrivals = []
    for _ in range(runs):
        with ThreadPoolExecutor(1) as pool:
            streaming = pool.submit(client.token_times, STREAM_TOKENS)
            while not streaming.done():
                began = time.perf_counter()
                client.get("/metrics")
                end = time.perf_counter()
                scrapes.append((began, end))
                controls.append((end + PAUSE_SECONDS, end + PAUSE_SECONDS + end - began))
                time.sleep(2 * PAUSE_SECONDS + end - began)
        arrivals.append(streaming.result())

    during, without = (
        [delay for times in arrivals for delay in delays(times, spans)]
        for spans in (scrapes, controls)
    )
    if min(len(during), len(without)) < 2:
        raise BenchError("the streams ended before two scrapes had been made")
    lines = client.get("/metrics").splitlines()
    row: Row = {
        "Series": sum(not line.startswith(b"#") for line in lines),
        "Scrapes": len(during),
        "Scrape, ms": 1000 * statistics.median(end - began for began, end in scrapes),
    }
    for name, seconds in (("During", during), ("Between", without)):
        row[f"{name}, p50 ms"] = 1000 * statistics.median(seconds)
        row[f"{name}, p99 ms"] = 1000 * statistics.quantiles(seconds, n=100, method="inclusive")[-1]
        row[f"{name}, most ms"] = 1000 * max(seconds)
    return row


def delays(arrivals: list[float], spans: list[Span]) -> list[float]:
    """For each span within the stream, return its longest gap between tokens, less the usual one.

    Steps slow down as the context grows, so the usual gap is the median of those nearby.
    """
    gaps = [second - first for first, second in pairwise(arrivals)]
    found = []
    for began, end in spans:
        if arrivals[0] < began and end < arrivals[-1]:
            first, last = bisect(arrivals, began) - 1, bisect(arrivals, end)
            nearby = gaps[max(first - NEARBY_GAPS, 0) : last + NEARBY_GAPS]
            found.append(max(gaps[first:last]) - statistics.median(nearby))
    return found
