"""Each rank's peak under the worst load that a server admits, beside its plan's total."""

import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

from lockstep.bench.client import PATIENCE_SECONDS, SCHEMA, BenchError, Client
from lockstep.bench.report import Row, Table
from lockstep.bench.server import CPU, Server
from lockstep.bench.setting import Setting
from model.loading import hub
from model.loading.config import read_config
from ranks.options import Options

# Short, so that filling every block takes minutes and not hours.
LENGTH = 512
ANSWER_TOKENS = 12
BATCH = 32
OPTIONS = f"--max-seq-len {LENGTH} --max-batch-size {BATCH} --speculative lookup --num-drafts 4"
# The dearest picks: every token's penalty, a sort of the vocabulary, and the most alternatives.
PICKING = {"temperature": 2, "top_p": 0.999, "repetition_penalty": 1.1, "logprobs": 20}
SCORED_PROMPTS = 3
ARRIVAL_SECONDS = 300
SEEN = ("num_requests", "request_success")


def peaks(setting: Setting) -> list[Table]:
    vocab_size = read_config(hub.fetch_config_files(setting.model), 1).vocab_size
    rows: list[Row] = []
    for ranks in (1, 2):
        with setting.stack:
            server = setting.server(f"{OPTIONS} {CPU}", ranks)
            _worst_load(server, vocab_size)
            totals = {event["rank"]: event["total"] for event in server.events("memory plan")}
            for rank, total in sorted(totals.items()):
                peak = server.memory(rank)[1]
                sizes = {"Plan's total, MB": total / 1e6, "Peak, MB": peak / 1e6}
                rows.append(
                    {"Rank": f"{rank} of {ranks}", **sizes, "Over, %": 100 * (total / peak - 1)}
                )
    return [Table("Resident memory under the worst load.", rows)]


def _worst_load(server: Server, vocab_size: int) -> None:
    """A full batch at full length, with full steps of prompts and drafts, and a full queue."""
    rng = random.Random(0)

    def prompt() -> list[int]:
        return rng.choices(range(vocab_size), k=LENGTH - ANSWER_TOKENS)

    def drafting() -> list[int]:
        """Its answer is held to a token that it ends with many of, so every draft is proposed."""
        return [*prompt()[:-20], *[1] * 20]

    bodies = [{"prompt": prompt(), "prompt_logprobs": 20} for _ in range(SCORED_PROMPTS)]
    bodies.append({"prompt": prompt(), **SCHEMA})
    bodies += [{"prompt": drafting(), "logit_bias": {1: 100}} for _ in range(BATCH - len(bodies))]
    with ExitStack() as stack, ThreadPoolExecutor(BATCH) as pool:

        def send(body: dict[str, object]) -> http.client.HTTPConnection:
            address = urlsplit(server.url).netloc
            connection = http.client.HTTPConnection(address, timeout=PATIENCE_SECONDS)
            whole = PICKING | {"max_tokens": ANSWER_TOKENS, "ignore_eos": True} | body
            connection.request("POST", "/v1/completions", json.dumps(whole))
            return stack.enter_context(closing(connection))

        running = [send(body) for body in bodies]
        _await_arrival(server, len(bodies))
        for _ in range(Options().max_queue_size // BATCH - 1):
            send({"prompt": [prompt() for _ in range(BATCH)]})
        list(pool.map(_answered, running))


def _await_arrival(server: Server, count: int) -> None:
    deadline = time.monotonic() + ARRIVAL_SECONDS
    while time.monotonic() < deadline:
        metrics = Client(server.url).metrics()
        if sum(value for name, value in metrics.items() if name.startswith(SEEN)) >= count:
            return
        time.sleep(0.1)
    raise BenchError("the server did not take in the requests")


def _answered(connection: http.client.HTTPConnection) -> None:
    response = connection.getresponse()
    body = response.read()
    if response.status != http.HTTPStatus.OK:
        raise BenchError(f"the server answered {response.status}: {body[:300]!r}")
