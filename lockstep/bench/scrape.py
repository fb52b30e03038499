"""The `scrape` suite: how long a request for /metrics holds up a stream."""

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

# DeepSeek-V3's 58 MoE layers of 256 experts, so narrow that a step takes a few milliseconds.
# Granite stores a layer's experts together, which makes so many quick to write.
SHAPE = TINY_SHAPES["granitemoe"] | {
    "model_type": "granitemoe", "num_hidden_layers": 58, "num_local_experts": 256,
    "hidden_size": 32, "intermediate_size": 32, "num_experts_per_tok": 1, "num_attention_heads": 2,
    "max_position_embeddings": 2048,
}  # fmt: skip
STREAM_TOKENS = 2000
PAUSE_SECONDS = 0.02
NEARBY_GAPS = 50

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
        "for as long after it."
    )
    return [Table(title, rows)]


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
    for name, seconds in (("During", during), ("After", without)):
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
