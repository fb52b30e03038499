"""The `memory` suite: each rank's peak under the worst load, compared with its memory plan."""

import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

from lockstep.bench.client import SCHEMA, TIMEOUT_SECONDS, BenchError, Client
from lockstep.bench.context import BenchContext
from lockstep.bench.report import Row, Table
from lockstep.bench.server import ON_CPU, Server
from lockstep.model.loading import hub
from lockstep.model.loading.config import read_config
from lockstep.ranks.options import Options

# The context is short, so that filling every KV block takes minutes and not hours.
SEQ_LEN = 512
ANSWER_TOKENS = 12
BATCH_SIZE = 32
OPTIONS = (
    f"--max-seq-len {SEQ_LEN} --max-batch-size {BATCH_SIZE} --speculative lookup --num-drafts 4"
)
# The sampling that takes most memory: a penalty, a sort of the vocabulary, and the most logprobs.
SAMPLING = {"temperature": 2, "top_p": 0.999, "repetition_penalty": 1.1, "logprobs": 20}
PROMPTS_WITH_LOGPROBS = 3
ARRIVAL_TIMEOUT_SECONDS = 300
# The metrics with these prefixes add up to the requests that are waiting, running or finished.
REQUEST_METRICS = ("num_requests", "request_success")


def memory_suite(bench: BenchContext) -> list[Table]:
    """Compare peak resident memory with the plan's total, on one rank and on two."""
    vocab_size = read_config(hub.fetch_config_files(bench.model), 1).vocab_size
    rows: list[Row] = []
    for ranks in (1, 2):
        with bench.stack:
            server = bench.server(f"{OPTIONS} {ON_CPU}", ranks)
            apply_worst_load(server, vocab_size)
            totals = {event["rank"]: event["total"] for event in server.events("memory plan")}
            for rank, total in sorted(totals.items()):
                _, peak = server.resident_bytes(rank)
                sizes = {"Plan's total, MB": total / 1e6, "Peak, MB": peak / 1e6}
                rows.append(
                    {"Rank": f"{rank} of {ranks}", **sizes, "Over, %": 100 * (total / peak - 1)}
                )
    return [Table("Resident memory under the worst load.", rows)]


def apply_worst_load(server: Server, vocab_size: int) -> None:
    """Run a full batch to full length, in steps full of prompts and drafts, with a full queue."""
    rng = random.Random(0)

    def prompt() -> list[int]:
        return rng.choices(range(vocab_size), k=SEQ_LEN - ANSWER_TOKENS)

    def repetitive_prompt() -> list[int]:
        """End with a run of the token that the answer is forced to, so lookup drafts in full."""
        return [*prompt()[:-20], *[1] * 20]

    bodies = [{"prompt": prompt(), "prompt_logprobs": 20} for _ in range(PROMPTS_WITH_LOGPROBS)]
    bodies.append({"prompt": prompt(), **SCHEMA})
    bodies += [
        {"prompt": repetitive_prompt(), "logit_bias": {1: 100}}
        for _ in range(BATCH_SIZE - len(bodies))
    ]
    with ExitStack() as stack, ThreadPoolExecutor(BATCH_SIZE) as pool:

        def send(body: dict[str, object]) -> http.client.HTTPConnection:
            address = urlsplit(server.url).netloc
            connection = http.client.HTTPConnection(address, timeout=TIMEOUT_SECONDS)
            fields = SAMPLING | {"max_tokens": ANSWER_TOKENS, "ignore_eos": True} | body
            connection.request("POST", "/v1/completions", json.dumps(fields))
            return stack.enter_context(closing(connection))

        running = [send(body) for body in bodies]
        _await_arrival(server, len(bodies))
        for _ in range(Options().max_queue_size // BATCH_SIZE - 1):
            send({"prompt": [prompt() for _ in range(BATCH_SIZE)]})
        list(pool.map(_await_answer, running))


def _await_arrival(server: Server, count: int) -> None:
    deadline = time.monotonic() + ARRIVAL_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        metrics = Client(server.url).metrics()
        arrived = sum(value for name, value in metrics.items() if name.startswith(REQUEST_METRICS))
        if arrived >= count:
            return
        time.sleep(0.1)
    raise BenchError("the server did not take in the requests")


def _await_answer(connection: http.client.HTTPConnection) -> None:
    response = connection.getresponse()
    body = response.read()
    if response.status != http.HTTPStatus.OK:
        raise BenchError(f"the server answered {response.status}: {body[:300]!r}")
