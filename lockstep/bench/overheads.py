"""The suites that read a server's own counters: where its time goes, and its experts' load."""

import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from lockstep.bench.client import STREAMS, Client
from lockstep.bench.context import BenchContext
from lockstep.bench.host_time import host_time
from lockstep.bench.report import Row, Table
from lockstep.bench.server import BASELINE_FLAGS
from lockstep.bench.trials import Trials, interleaved, ratios
from lockstep.collectives.expert_placement import balanced_placement, rows_by_rank

BATCHES = (1, 16, 64, 256)
WORLD_SIZES = (2, 4, 8)
PHASES = ("schedule", "announce", "verify", "propose", "verdict")
PLANNED_SEQUENCES = 8
CONTEXT, LONG_CONTEXT = 512, 128 * 1024


def overheads_suite(bench: BenchContext) -> list[Table]:
    """Measure what the cross-check, the scheduler and the plan add to a decoding step."""
    rows: list[Row] = []
    options = f"--speculative off --max-batch-size {BATCHES[-1]} --max-seq-len {CONTEXT}"
    for ranks, batches in ((1, BATCHES), (2, BATCHES[:2])):
        client = bench.client(options, ranks)
        for batch in batches:
            counts = client.metric_increases(bench.prompts(client), batch)
            spent = {p: counts[f"step_phase_seconds_total {p}"] for p in PHASES}
            ms_per_step = 1000 / counts["steps_total"]
            rows.append(
                {
                    "Ranks": ranks,
                    "Sequences": batch,
                    "Step, ms": sum(spent.values()) * ms_per_step,
                    "Verdict phase, %": 100 * spent["verdict"] / sum(spent.values()),
                    "Schedule phase, ms": spent["schedule"] * ms_per_step,
                    "Host alone, ms": 1000 * host_time(1, 1, batch, 1, runs_ahead=False).seconds,
                }
            )
    plans: list[Row] = []
    for context in (CONTEXT, LONG_CONTEXT):
        host = host_time(1, 1, PLANNED_SEQUENCES, 1, context=context)
        figures = {"Plan, kB": host.plan_bytes / 1000, "Host time, ms": 1000 * host.seconds}
        plans.append({"Sequences": PLANNED_SEQUENCES, "Context": context, **figures})
    return [
        Table("Rank 0's time while all sequences decode.", rows),
        Table("A decoding step's plan, and the host's whole time in the step.", plans),
    ]


def placement_suite(bench: BenchContext) -> list[Table]:
    """Place experts by a profile of some prompts, and measure balance and speed on others."""
    plain = bench.client(ranks=2)
    prompts = bench.prompts(bench.client())
    seen, unseen = prompts[: STREAMS // 2], prompts[STREAMS // 2 :]
    profile = _profile_after(plain, seen)
    loads = (np.array(_profile_after(plain, unseen)) - profile).tolist()
    redundant = -(-len(loads[0]) // 4)
    balance: list[Row] = []
    for world_size in (world_size for world_size in WORLD_SIZES if world_size <= len(loads[0])):
        even = sum(map(sum, loads)) / world_size
        balance.append({"Ranks": world_size})
        places: dict[str, Callable[[list[int], int], list[int] | None]] = {
            "Contiguous": lambda *_: None,
            "Placed": balanced_placement,
            f"With {redundant} copies": partial(balanced_placement, num_redundant=redundant),
        }
        for name, place in places.items():
            pairs = zip(loads, profile, strict=True)
            busiest = sum(
                max(rows_by_rank(new, place(old, world_size), world_size)) for new, old in pairs
            )
            balance[-1][name] = busiest / even

    file = Path(bench.stack.enter_context(tempfile.TemporaryDirectory()), "profile.json")
    file.write_text(json.dumps({"format": 1, "rows": profile}))
    placed = f"{BASELINE_FLAGS} --expert-profile {file}"
    clients = {
        "plain": plain,
        "placed": bench.client(placed, 2),
        "copies": bench.client(f"{placed} --num-redundant-experts {redundant}", 2),
    }
    workloads = {"Prefill": Client.prefill, "Decode, 1 stream": Client.decode_one}
    trials: Trials = {
        (label, name): partial(workload, client, unseen)
        for label, workload in workloads.items()
        for name, client in clients.items()
    }
    interleaved(trials, 1)  # The first use of a page of memory is a fault.
    rates = interleaved(trials, bench.runs)
    speeds: list[Row] = [
        {
            "Workload": each,
            "Against contiguous": ratios(rates[each, "placed"], rates[each, "plain"]),
            f"With {redundant} copies": ratios(rates[each, "copies"], rates[each, "plain"]),
        }
        for each in workloads
    ]
    title = (
        "The rows of each layer's busiest rank over an even share, on prompts not in the profile."
    )
    return [Table(title, balance), Table("Speed on two ranks with placed experts.", speeds)]


def _profile_after(client: Client, prompts: list[list[int]]) -> list[list[int]]:
    client.decode_many(prompts)
    time.sleep(0.5)  # Rank 0 sends the expert load just after the last tokens.
    return list(json.loads(client.get("/expert-profile"))["rows"])
