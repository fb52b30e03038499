"""The `latency` suite and its plot: how long tokens take to arrive, under two kinds of load."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from lockstep.bench.client import (
    BUSY_STREAMS,
    PREFILL_TOKENS,
    BenchError,
    Client,
    Stream,
    chunk_gaps,
)
from lockstep.bench.context import BenchContext
from lockstep.bench.report import Row, Table
from lockstep.bench.server import PACED_FLAGS
from lockstep.bench.trials import ratios

CLIENTS = (1, 2, 4, 8, 16)
MIN_REQUESTS = 8
PERCENTILES = (50, 99)
LATENCIES = ("First token", "Between tokens")
FIXED_CHUNKS = "--no-adaptive-prefill"
PREFILL = "Prefill, tokens/s"


def latency_suite(bench: BenchContext) -> list[Table]:
    """Measure throughput, the time to the first token, and the time between tokens."""
    client = bench.client(PACED_FLAGS)
    closed_loop = _closed_loop_table(bench, client)
    clients = {bench.url or "Default": client}
    if not bench.url:
        clients[FIXED_CHUNKS] = bench.client()
    return [closed_loop, _arriving_prompts_table(bench, clients)]


def _closed_loop_table(bench: BenchContext, client: Client) -> Table:
    rows = []
    for clients in CLIENTS:
        requests = max(3 * clients, MIN_REQUESTS)
        streams = client.closed_loop(bench.prompts(client), clients, requests)
        elapsed = max(each.arrivals[-1] for each in streams) - min(each.sent for each in streams)
        first_tokens = [stream.arrivals[0] - stream.sent for stream in streams]
        gaps = chunk_gaps(streams)
        row: Row = {"Clients": clients, "Requests": len(streams)}
        row["Tokens/s"] = sum(len(stream.tokens) for stream in streams) / elapsed
        for name, seconds in zip(LATENCIES, (first_tokens, gaps), strict=True):
            row |= {
                f"{name}, p{p} ms": 1000 * float(np.percentile(seconds, p)) for p in PERCENTILES
            }
        rows.append(row)
    return Table("Each client sends its next request when the last has ended.", rows)


def _arriving_prompts_table(bench: BenchContext, clients: dict[str, Client]) -> Table:
    """Measure on each server what prompts do to streams. The last server is the baseline."""
    prompts = bench.prompts(next(iter(clients.values())))
    figures: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in clients}
    for client in clients.values():
        # Warm up, because the first use of each page of memory is a page fault.
        client.prefill(prompts)
    for name in list(clients) * bench.runs:
        for column, value in smoothness(
            *clients[name].decode_while_prompts_arrive(prompts)
        ).items():
            figures[name][column].append(value)
    *others, baseline = figures.values()
    rows: list[Row] = [{"Server": name, **columns} for name, columns in figures.items()]
    if others:
        for row, columns in zip(rows, figures.values(), strict=True):
            row["Prefill against the last row"] = ratios(columns[PREFILL], baseline[PREFILL])
    title = f"{BUSY_STREAMS} streams decode while prompts of {PREFILL_TOKENS} tokens arrive."
    return Table(title, rows)


def smoothness(streams: list[Stream], arrived: list[Stream]) -> dict[str, float]:
    """Return the times between the streams' tokens, and the rate that the arriving prompts got."""
    gaps = chunk_gaps(streams)
    median, tail = map(float, np.percentile(gaps, PERCENTILES))
    waited = sum(prompt.arrivals[0] - prompt.sent for prompt in arrived)
    return {
        "Between tokens, p50 ms": 1000 * median,
        "Between tokens, p99 ms": 1000 * tail,
        "p99 over p50": tail / median,
        PREFILL: len(arrived) * PREFILL_TOKENS / waited,
    }


def make_plotter(path: Path) -> Callable[[Table], None]:
    """Check now that a plot can be drawn, and return a function that draws the suite's table."""
    try:
        from matplotlib import rc_context, ticker
        from matplotlib.figure import Figure
    except ImportError:
        raise BenchError("--plot needs matplotlib: pip install matplotlib") from None
    if path.suffix not in (".svg", ".png", ".pdf"):
        raise BenchError("--plot takes a file that ends in .svg, .png or .pdf")

    def draw(table: Table) -> None:
        columns = {name: np.array([row[name] for row in table.rows]) for name in table.rows[0]}
        figure = Figure(figsize=(10, 3), layout="constrained")
        throughput, *latencies = panels = figure.subplots(1, 3)
        throughput.plot(columns["Clients"], columns["Tokens/s"], "o-")
        throughput.set(title="Answer tokens a second", ylim=(0, None))
        for panel, name in zip(latencies, LATENCIES, strict=True):
            for p in PERCENTILES:
                panel.plot(columns["Clients"], columns[f"{name}, p{p} ms"], "o-", label=f"p{p}")
            panel.set(title=f"{name}, ms", yscale="log")
            panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            panel.yaxis.set(major_formatter="{x:,.0f}", minor_formatter=ticker.NullFormatter())
            panel.legend(frameon=False)
        for panel in panels:
            panel.set_xscale("log", base=2)
            panel.set_xticks(CLIENTS, list(map(str, CLIENTS)))
            panel.set_xlabel("Clients")
            panel.grid(alpha=0.3)
        with rc_context({"svg.fonttype": "none"}):
            figure.savefig(path)

    return draw
