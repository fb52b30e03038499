"""Runs each workload on Lockstep and on the peer in turn, and prints a table."""

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from lockstep.bench.client import (
    GREEDY,
    PREFILL_TOKENS,
    SAMPLED,
    SCHEMA,
    STREAMS,
    BenchError,
    Client,
)
from lockstep.bench.limit import against_limit, beside_transformers
from lockstep.bench.memory import peaks
from lockstep.bench.peer import LlamaCpp
from lockstep.bench.server import CPU, PLAIN, Server, started
from lockstep.bench.shapes import SHAPES
from lockstep.bench.synthetic import write_random
from lockstep.bench.trials import Rates, Trials, cell, interleaved, ratios
from model.errors import ModelError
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
    except (BenchError, ModelError, OSError, ValueError) as error:
        print(f"lockstep bench: {error}", file=sys.stderr)
        return 1
    return 0


def _measure(arguments: argparse.Namespace, servers: ExitStack) -> list[str]:
    threads = arguments.threads or usable_cores()
    peer = LlamaCpp(arguments.llama_bin, arguments.gguf, threads) if arguments.gguf else None
    if peer:
        peer.check()
    model = arguments.model
    if arguments.random:
        model = servers.enter_context(tempfile.TemporaryDirectory())
        fields = SHAPES[arguments.random] | {"model_type": arguments.random}
        write_random(Path(model), fields, arguments.fp8)
    if arguments.suite == "memory":
        return peaks(model, threads)
    if suite := {"limit": against_limit, "prefill": beside_transformers}.get(arguments.suite):
        client = Client(servers.enter_context(started(model, 1, threads, f"{PLAIN} {CPU}")).url)
        return suite(model, client, threads, arguments.runs)
    speed, sampling = (arguments.suite in ("usual", name) for name in ("speed", "sampling"))
    clients, lines = {}, []
    if arguments.url:
        clients[arguments.url] = Client(arguments.url)
    for ranks in () if arguments.url else (1, 2) if speed else (1,):
        each = max(threads // ranks, 1)
        server = servers.enter_context(started(model, ranks, each))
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
    resident, peak = server.memory(1)
    return [
        f"A worker of two ranks, after a short request: {resident / 1e9:.2f} GB resident, "
        f"{peak / 1e9:.2f} GB at its peak.",
        f"The idle two-rank server: {server.idle_load():.1%} of a core.",
        "",
    ]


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
    return interleaved(trials, runs)


def _picking(client: Client, prompts: list[list[int]], runs: int) -> list[str]:
    ways = {"Sampled": SAMPLED, "Greedy": GREEDY, "JSON schema": SCHEMA}
    trials: Trials = {
        (str(streams), way): partial(client.decode_as, picking, streams, prompts)
        for streams in (1, STREAMS)
        for way, picking in ways.items()
    }
    rates = interleaved(trials, runs)
    lines = [
        "| Picking | Streams | Tokens a second | Against greedy, run by run |",
        "|---" * 4 + "|",
    ]
    for (streams, way), ours in rates.items():
        against = ratios(ours, rates[streams, "Greedy"])
        lines.append(f"| {way} | {streams} | {cell(ours)} | {cell(against, 2)} |")
    return lines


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
            against = f"{cell(theirs)} | {statistics.median(ours) / statistics.median(theirs):.2f}"
        lines.append(f"| {WORKLOADS[workload]} | {name} | {cell(ours)} | {against} |")
    return [*lines, ""]
