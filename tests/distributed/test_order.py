import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import Server, torchrun
from tests.support.rig import plain_tokens, prompt

pytestmark = pytest.mark.slow

CONTEXT = 64


def test_every_rank_runs_verify_propose_verdict_in_every_step(glm):
    options = f"--speculative mtp --num-drafts 2 --max-seq-len {CONTEXT} --max-prefill-tokens 16"
    server = Server(glm, f"{options} --log-level debug", ranks=3, python=torchrun(3))
    with server, ThreadPoolExecutor(4) as pool:
        to_the_limit = [pool.submit(server.tokens, prompt(n), CONTEXT - n) for n in (5, 40, 63)]
        short = [pool.submit(server.tokens, prompt(9), count) for count in range(1, 7)]
        sampled = pool.submit(server.tokens, prompt(7), 20, temperature=0.5, seed=1)
        for length, future in zip((5, 40, 63), to_the_limit, strict=True):
            assert future.result() == plain_tokens(glm, prompt(length), CONTEXT - length)
        assert [len(future.result()) for future in [*short, sampled]] == [1, 2, 3, 4, 5, 6, 20]
        server.interrupt()
        steps = [[e for e in server.events("step") if e["rank"] == rank] for rank in range(3)]

    records = [[(e["step"], e["collectives"], e["verdicts"]) for e in mine] for mine in steps]
    assert records[0] == records[1] == records[2]
    assert [number for number, *_ in records[0]] == list(range(len(records[0])))
    for number, collectives, _ in records[0]:
        parts = [re.fullmatch(r"the (\w+).* in (\w+) of step (\d+)", tag) for tag in collectives]
        assert {int(part[3]) for part in parts} == {number}
        phases = [phase for phase, _ in itertools.groupby(part[2] for part in parts)]
        assert phases == ["announce", "verify", "propose", "verdict"]
        assert ("sum", "propose") in [part.group(1, 2) for part in parts]
    verdicts = [verdict for *_, verdicts in records[0] for verdict in verdicts]
    assert {verdict["accepted"] for verdict in verdicts} == {0, 1, 2}
    assert max(verdict["position"] for verdict in verdicts) == CONTEXT - 1
