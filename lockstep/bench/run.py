"""Runs each workload on Lockstep and on the peer in turn, and prints a table."""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from tqdm import tqdm

from lockstep.bench.client import PREFILL_TOKENS, STREAMS, BenchError, Client
from lockstep.bench.peer import LlamaCpp
from lockstep.bench.server import started
from ranks.sizing import usable_cores

WORKLOADS = {
    "decode_one": "Decode, 1 stream",
    "prefill": f"Prefill, {PREFILL_TOKENS} tokens",
    "decode_many": f"Decode, {STREAMS} streams",
}
PEER = "llama.cpp"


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
    clients, notes = {}, []
    if arguments.url:
        clients[arguments.url] = Client(arguments.url)
    else:
        for ranks in (1, 2):
            each = max(threads // ranks, 1)
            server = servers.enter_context(started(arguments.model, ranks, each))
            client = clients[f"{ranks} x {each}"] = Client(server.url)
        client.decode_one([list(range(16))])
        resident, peak = server.worker_memory()
        notes = [
            "",
            f"A worker of two ranks, after a short request: {resident / 1e9:.2f} GB resident, "
            f"{peak / 1e9:.2f} GB at its peak.",
            f"The idle two-rank server: {server.idle_load():.1%} of a core.",
        ]

    prompts = next(iter(clients.values())).write_prompts()
    trials: dict[tuple[str, str], Callable[[], float]] = {}
    for workload in WORKLOADS:
        for name, client in clients.items():
            trials[workload, name] = partial(getattr(client, workload), prompts)
            trials[workload, name]()  # The first use of a page of memory is a fault.
        if peer:
            trials[workload, PEER] = getattr(peer, workload)
    rates = defaultdict(list)
    for key in tqdm(list(trials) * arguments.runs, desc="Measuring", unit="trial", disable=None):
        rates[key].append(trials[key]())
    return _table(rates, "Server" if arguments.url else "Ranks x threads") + notes


def _table(rates: dict[tuple[str, str], list[float]], heading: str) -> list[str]:
    def cell(runs: list[float]) -> str:
        return f"{statistics.median(runs):.1f} ({min(runs):.1f} to {max(runs):.1f})"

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
            against = f"{cell(theirs)} | {statistics.median(ours) / statistics.median(theirs):.2f}"
        lines.append(f"| {WORKLOADS[workload]} | {name} | {cell(ours)} | {against} |")
    return lines
