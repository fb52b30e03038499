import json
import time
from functools import partial
from typing import get_args

import openai
import pytest

from ranks.options import DrillKind
from tests.gpu.gpus import RANKS, needs_gpu, python_on_gpus
from tests.support.faults import FAULTS, expect_loud_end
from tests.support.processes import Command, Server
from tests.support.rig import alone, plain_tokens, prompt

pytestmark = needs_gpu

MTP = "--speculative mtp --num-drafts 1"


def serve(folder, options):
    return Server(folder, options, RANKS, python=python_on_gpus(), device="cuda")


def test_several_ranks_give_one_ranks_bits(glm):
    runs = [f"{glm}:bfloat16:everything", f"{glm}:float32:batched"]
    with Command([*python_on_gpus(), "-m", "tests.distributed.on_ranks", "nccl", *runs]) as run:
        assert run.finish() == 0
        reports = [json.loads(line) for line in run.output.splitlines() if line.startswith("{")]
    assert [report["transport"] for report in reports] == ["nccl"] * 2
    for report in reports:
        wanted = alone(*report["run"].split(":")[:2], device="cuda", enforce_eager=True)
        assert report["bits"] == wanted


def test_drills_are_caught_and_idleness_is_no_fault(glm):
    cases = [(kind, (RANKS - 1, 0)[n % 2]) for n, kind in enumerate(get_args(DrillKind))]
    drills = [f"--drill {kind}:{rank}:{2 * n + 1}" for n, (kind, rank) in enumerate(cases)]
    wanted = plain_tokens(glm, prompt(37), 20, device="cuda")
    with serve(glm, " ".join([MTP, "--step-timeout 3", *drills])) as server:
        ready = server.events("rank ready")[0]
        assert (ready["transport"], ready["graphs"]) == ("nccl", True)
        for kind, rank in cases:
            named = RANKS > 2 or kind in ("expert", "head", "sum", "nan")
            with pytest.raises(
                openai.InternalServerError, match=f"Rank {rank} went" if named else "a tie"
            ):
                server.tokens(prompt(37), 20)
            assert server.tokens(prompt(37), 20) == wanted
        assert server.metric("verdict_mismatches_total") == len(cases)
        time.sleep(15)  # Past the step timeout, and NCCL's own.
        assert server.tokens(prompt(37), 20) == wanted
        server.interrupt()


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_lost_rank_does_not_leave_the_others_waiting_in_a_graph(glm, fault):
    with serve(glm, f"{MTP} --step-timeout 3") as server:
        make, cause = FAULTS[fault]
        expect_loud_end(server, partial(make, server, 1), cause.format(1), 3)
