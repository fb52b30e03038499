"""The `restarts` suite: how long a stream waits for new ranks, against a start of the server."""

import tempfile
import time
from itertools import pairwise

from lockstep.bench.client import BenchError, Client, Stream
from lockstep.bench.context import BenchContext
from lockstep.bench.report import Row, Table
from lockstep.bench.server import Server
from lockstep.bench.trials import ratios

RANKS = 2
PROMPT = list(range(100, 164))
TOKENS, TOKENS_BEFORE_KILL = 24, 8
# Each stage, and the event in the log that ends it. The last one ends with a token.
STAGES = {"Imports": "rank location", "Memory plan": "memory plan"}
LAST_STAGE = "Weights, warm-up and the prompt"


def restarts_suite(bench: BenchContext) -> list[Table]:
    """In each run, start a server whose files are cached, and kill a rank under a stream."""
    starts, restarts = [], []
    for run in range(bench.runs + 1):
        began = time.time()
        with bench.stack:
            flights = bench.stack.enter_context(tempfile.TemporaryDirectory())
            server = bench.server(f"--max-restarts 1 --flight-dir {flights}", RANKS)
            client = Client(server.url)
            expected = client.stream(PROMPT, TOKENS, lambda stream: None)
            if run:  # The first only warms the caches of the files.
                starts.append(_stages(server, began, expected.arrivals[0]))
                restarts.append(_kill(server, client, run % RANKS, expected.tokens))

    def row(name: str, runs: list[dict[str, float]]) -> Row:
        return {"": name} | {stage: [each[stage] for each in runs] for stage in runs[0]}

    totals = ([each["Total"] for each in runs] for runs in (restarts, starts))
    return [
        Table(
            f"Seconds to the next token, on {RANKS} ranks.",
            [row("From a warm start", starts), row("From a kill", restarts)],
        ),
        Table("A restart against a start.", [{"Ratio of the times": ratios(*totals)}]),
    ]


def _kill(server: Server, client: Client, rank: int, expected: list[int]) -> dict[str, float]:
    killed: list[float] = []

    def kill(stream: Stream) -> None:
        if len(stream.tokens) >= TOKENS_BEFORE_KILL and not killed:
            killed.append(time.time())
            server.rank(rank).kill()

    stream = client.stream(PROMPT, TOKENS, kill)
    if stream.tokens != expected:
        raise BenchError("an answer changed in a restart")
    if not client.metrics()["resumed_requests_total"]:
        raise BenchError("the answer ended before the kill took effect: use a larger model")
    _, after_gap = max(pairwise(stream.arrivals), key=lambda pair: pair[1] - pair[0])
    return _stages(server, killed[0], after_gap)


def _stages(server: Server, began: float, token_arrival: float) -> dict[str, float]:
    end = token_arrival + time.time() - time.perf_counter()
    times = [began, *map(server.last_time, STAGES.values()), end]
    seconds = (later - earlier for earlier, later in pairwise(times))
    return dict(zip([*STAGES, LAST_STAGE], seconds, strict=True)) | {"Total": end - began}
