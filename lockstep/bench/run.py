"""Runs each workload on Lockstep and on the peer in turn, and prints a table."""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from tqdm import tqdm

from lockstep.bench.client import (
    GREEDY,
    PREFILL_TOKENS,
    SAMPLED,
    SCHEMA,
    STREAMS,
    BenchError,
    Client,
)
from lockstep.bench.peer import LlamaCpp
from lockstep.bench.server import Server, started
from ranks.sizing import usable_cores

WORKLOADS = {
    "decode_one": "Decode, 1 stream",
    "prefill": f"Prefill, {PREFILL_TOKENS} tokens",
    "decode_many": f"Decode, {STREAMS} streams",
}
PEER = "llama.cpp"

Trials = dict[tuple[str, str], Callable[[], float]]
Rates = dict[tuple[str, str], list[float]]


def bench(arguments: argparse.Namespace) -> int:
    try:
        with ExitStack() as servers:
            print(*_measure(arguments, servers), sep="\n")
    except (BenchError, OSError, ValueError) as error:
        print(f"lockstep bench: {error}", file=sys.stderr)
        return 1
    return 0


def _measure(arguments: argparse.Namespace, servers: ExitStack) -> list[str]:
    threads = arguments.threads or usable_cores()
    peer = LlamaCpp(arguments.llama_bin, arguments.gguf, threads) if arguments.gguf else None
    if peer:
        peer.check()
    speed, sampling = (arguments.suite in ("all", suite) for suite in ("speed", "sampling"))
    clients, lines = {}, []
    if arguments.url:
        clients[arguments.url] = Client(arguments.url)
    for ranks in () if arguments.url else (1, 2) if speed else (1,):
        each = max(threads // ranks, 1)
        server = servers.enter_context(started(arguments.model, ranks, each))
        client = clients[f"{ranks} x {each}"] = Client(server.url)
        if ranks == 2:
            lines += _footprint(server, client)
    first = next(iter(clients.values()))
    prompts = first.write_prompts()
    if speed:
        heading = "Server" if arguments.url else "Ranks x threads"
        lines += _table(_speeds(clients, peer, prompts, arguments.runs), heading)
    if sampling:
        lines += _picking(first, prompts, arguments.runs)
    return lines


def _footprint(server: Server, client: Client) -> list[str]:
    client.decode_one([list(range(16))])
    resident, peak = server.worker_memory()
    return [
        f"A worker of two ranks, after a short request: {resident / 1e9:.2f} GB resident, "
        f"{peak / 1e9:.2f} GB at its peak.",
        f"The idle two-rank server: {server.idle_load():.1%} of a core.",
        "",
    ]


def _interleaved(trials: Trials, runs: int) -> Rates:
    rates = defaultdict(list)
    for key in tqdm(list(trials) * runs, desc="Measuring", unit="trial", disable=None):
        rates[key].append(trials[key]())
    return rates


def _speeds(
    clients: dict[str, Client], peer: LlamaCpp | None, prompts: list[list[int]], runs: int
) -> Rates:
    trials: Trials = {}
    for workload in WORKLOADS:
        for name, client in clients.items():
            trials[workload, name] = partial(getattr(client, workload), prompts)
            trials[workload, name]()  # The first use of a page of memory is a fault.
        if peer:
            trials[workload, PEER] = getattr(peer, workload)
    return _interleaved(trials, runs)


def _picking(client: Client, prompts: list[list[int]], runs: int) -> list[str]:
    ways = {"Sampled": SAMPLED, "Greedy": GREEDY, "JSON schema": SCHEMA}
    trials: Trials = {
        (str(streams), way): partial(client.decode_as, picking, streams, prompts)
        for streams in (1, STREAMS)
        for way, picking in ways.items()
    }
    rates = _interleaved(trials, runs)
    lines = [
        "| Picking | Streams | Tokens a second | Against greedy, run by run |",
        "|---" * 4 + "|",
    ]
    for (streams, way), ours in rates.items():
        ratios = [a / b for a, b in zip(ours, rates[streams, "Greedy"], strict=True)]
        lines.append(f"| {way} | {streams} | {_cell(ours)} | {_cell(ratios, 2)} |")
    return lines


def _cell(runs: list[float], digits: int = 1) -> str:
    return "{1:.{0}f} ({2:.{0}f} to {3:.{0}f})".format(
        digits, statistics.median(runs), min(runs), max(runs)
    )


def _table(rates: Rates, heading: str) -> list[str]:
    lines = [
        "Tokens a second: median (least to most).",
        "",
        f"| Workload | {heading} | Lockstep | {PEER} | Ratio |",
        "|---|---|---|---|---|",
    ]
    for (workload, name), ours in rates.items():
        if name == PEER:
            continue
        against = "not run | "
        if theirs := rates.get((workload, PEER)):
            against = f"{_cell(theirs)} | {statistics.median(ours) / statistics.median(theirs):.2f}"
        lines.append(f"| {WORKLOADS[workload]} | {name} | {_cell(ours)} | {against} |")
    return [*lines, ""]
