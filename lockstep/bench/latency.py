"""The `latency` suite and its plot: how long tokens take to arrive, by the number of clients."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np

from lockstep.bench.client import BenchError
from lockstep.bench.context import BenchContext
from lockstep.bench.report import Row, Table

CLIENTS = (1, 2, 4, 8, 16)
MIN_REQUESTS = 8
PERCENTILES = (50, 99)
LATENCIES = ("First token", "Between tokens")


def latency_suite(bench: BenchContext) -> list[Table]:
    """Measure throughput, the time to the first token, and the time between tokens."""
    client, rows = bench.client(), []
    for clients in CLIENTS:
        requests = max(3 * clients, MIN_REQUESTS)
        streams = client.closed_loop(bench.prompts(client), clients, requests)
        elapsed = max(each.arrivals[-1] for each in streams) - min(each.sent for each in streams)
        first_tokens = [stream.arrivals[0] - stream.sent for stream in streams]
        gaps = [b - a for stream in streams for a, b in pairwise(stream.arrivals)]
        row: Row = {"Clients": clients, "Requests": len(streams)}
        row["Tokens/s"] = sum(len(stream.tokens) for stream in streams) / elapsed
        for name, seconds in zip(LATENCIES, (first_tokens, gaps), strict=True):
            row |= {
                f"{name}, p{p} ms": 1000 * float(np.percentile(seconds, p)) for p in PERCENTILES
            }
        rows.append(row)
    return [Table("Each client sends its next request when the last has ended.", rows)]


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
