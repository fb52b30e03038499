"""The `long` and `width` suites: the workloads on which no kernel was tuned."""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from lockstep.bench.agent_turns import agent_table
from lockstep.bench.client import (
    GREEDY,
    OPENINGS,
    STREAM_PROMPT_TOKENS,
    STREAM_TOKENS,
    TIMEOUT_SECONDS,
    BatchRates,
    BenchError,
    Client,
)
from lockstep.bench.context import BenchContext
from lockstep.bench.peers import IK, LOCKSTEP, WEIGHTS
from lockstep.bench.report import Row, Table
from lockstep.bench.server import BASELINE_FLAGS, ON_CPU, quantization_flag, run_server
from lockstep.bench.speed import LLAMA_CPP
from lockstep.bench.trials import Trials, interleaved, ratio_of_medians, ratios, seconds_of

MANY_STREAMS = 64
FLAGS = f"{BASELINE_FLAGS} {ON_CPU} --max-batch-size {MANY_STREAMS}"


def long_suite(bench: BenchContext) -> list[Table]:
    """Time the prefill of long prompts, and the decoding after them."""
    return [_batch_table(bench, bench.contexts, streams=1)]


def width_suite(bench: BenchContext) -> list[Table]:
    """Time many streams, an agent's turns, start-up and a batch job."""
    many = _batch_table(bench, [STREAM_PROMPT_TOKENS], MANY_STREAMS)
    return [many, agent_table(bench), _start_table(bench)]


def _batch_table(bench: BenchContext, contexts: Sequence[int], streams: int) -> Table:
    """Compare with the peers as stored, or else in each format that ik_llama.cpp was given."""
    rows: list[Row] = []
    for quantization in [None] if bench.url else bench.ik_llama_cpp or [None]:
        with bench.stack:
            client = bench.client(f"{FLAGS} {quantization_flag(quantization)}")
            prompts = bench.prompts(client)
            client.decode_one(prompts)  # Warm up.
            engines: dict[str, Callable[[int, int], BatchRates]]
            engines = {LOCKSTEP: partial(client.batched, prompts)}
            if ik := bench.ik_llama_cpp.get(quantization):
                engines[IK] = ik.batched
            if bench.llama_cpp and not quantization:
                engines[LLAMA_CPP] = bench.llama_cpp.batched
            for context in contexts:
                rates = defaultdict(list)
                for name in list(engines) * bench.runs:
                    rates[name].append(engines[name](context, streams))
                head: Row = {"Weights": WEIGHTS[quantization], "Prompt": context}
                rows += (head | _compared(rates, each) for each in BatchRates._fields)
    return Table(f"Tokens a second, with {streams} at once.", rows)


def _compared(rates: dict[str, list[BatchRates]], workload: str) -> Row:
    found = {name: [getattr(run, workload) for run in runs] for name, runs in rates.items()}
    row: Row = {"Workload": workload.capitalize(), LOCKSTEP: found[LOCKSTEP]}
    for peer in (IK, LLAMA_CPP):
        row[peer] = found.get(peer)
        row[f"Ratio to {peer}"] = ratio_of_medians(found[LOCKSTEP], found.get(peer))
    return row


def _start_table(bench: BenchContext) -> Table:
    """Time whole processes, from their start to their exit."""
    body = GREEDY | {"max_tokens": STREAM_TOKENS, "ignore_eos": True}
    prompts = [f"{number}. {OPENINGS[number % len(OPENINGS)]}" for number in range(MANY_STREAMS)]

    def serve(request: dict[str, object]) -> None:
        with run_server(bench.model, 1, bench.threads, FLAGS) as server:
            Client(server.url).post("/v1/completions", request)

    works: dict[tuple[str, str], Callable[[], None]] = {
        ("token", LOCKSTEP): partial(serve, body | {"prompt": prompts[0], "max_tokens": 1}),
        ("job", LOCKSTEP): partial(_run_job, bench, [body | {"prompt": each} for each in prompts]),
        ("job", "HTTP"): partial(serve, body | {"prompt": prompts}),
    }
    if ik := bench.ik_llama_cpp.get(None):
        works["token", IK] = ik.first_token
    trials: Trials = {key: partial(seconds_of, work) for key, work in works.items()}
    seconds = interleaved(trials, bench.runs)

    def row(title: str, work: str, against: str) -> Row:
        ours, theirs = seconds[work, LOCKSTEP], seconds.get((work, against))
        cells: Row = {"Work": title, "Seconds": ours, "Against": against, "Its seconds": theirs}
        return cells | {"Ratio of the times": theirs and ratios(ours, theirs)}

    rows = [
        row("A server that makes one token", "token", IK),
        row(f"A batch job of {MANY_STREAMS} requests", "job", "HTTP"),
    ]
    return Table("From the start of a process to its exit.", rows)


def _run_job(bench: BenchContext, bodies: list[dict[str, object]]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        requests, results = Path(folder, "requests.jsonl"), Path(folder, "results.jsonl")
        lines = (
            {"custom_id": str(number), "method": "POST", "url": "/v1/completions", "body": body}
            for number, body in enumerate(bodies)
        )
        requests.write_text("\n".join(map(json.dumps, lines)))
        command = [sys.executable, "-P", "-m", "lockstep", "generate", "--model", bench.model]
        command += ["-i", str(requests), "-o", str(results), "--threads", str(bench.threads)]
        done = subprocess.run(
            [*command, *FLAGS.split()], capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )
        if done.returncode:
            raise BenchError(f"the batch job failed:\n{done.stderr[-1000:]}")
