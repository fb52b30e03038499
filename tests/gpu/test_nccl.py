import json
import time
from functools import partial
from typing import get_args

import openai
import pytest

from lockstep.ranks.options import DrillKind
from tests.gpu.gpus import DEVICE, ON_GPU, RANKS, needs_device, needs_gpu, python_on_gpus
from tests.support.faults import FAULTS, expect_loud_end
from tests.support.processes import Command, Server
from tests.support.rig import alone, plain_tokens, prompt, varied, workload

pytestmark = needs_device

MTP = "--speculative mtp --num-drafts 1"


def serve(folder, options):
    return Server(folder, options, RANKS, python=python_on_gpus(), device="cuda")


def assert_one_ranks_bits(*runs, **options):
    """Make runs in the form that `on_ranks` takes. `options` are those that change their bits."""
    transport = "nccl" if ON_GPU else "gloo"
    runs = [":".join([run, *map("=".join, options.items())]) for run in runs]
    with Command([*python_on_gpus(), "-m", "tests.distributed.on_ranks", transport, *runs]) as run:
        assert run.finish() == 0
        reports = [json.loads(line) for line in run.output.splitlines() if line.startswith("{")]
    assert [report["transport"] for report in reports] == [transport] * len(runs)
    for report in reports:
        folder, dtype = report["run"].split(":")[:2]
        assert report["bits"] == alone(folder, dtype, device=DEVICE, enforce_eager=True, **options)


def test_several_ranks_give_one_ranks_bits(glm):
    assert_one_ranks_bits(f"{glm}:bfloat16:everything", f"{glm}:float32:batched")


def test_placed_experts_give_one_ranks_bits(glm, tmp_path):
    rig = varied(glm, "bfloat16", "batched", device=DEVICE)
    rig.run(workload())
    profile = {"format": 1, "rows": rig.executor.runner.decoder.expert_load.tolist()}
    (tmp_path / "profile").write_text(json.dumps(profile))
    run = f"{glm}:bfloat16:everything:expert_profile={tmp_path}/profile"
    assert_one_ranks_bits(run, f"{run}:num_redundant_experts=3:data_parallel_size={RANKS}")


@pytest.mark.parametrize("groups", [n for n in sorted({2, RANKS}) if RANKS % n == 0])
def test_attention_groups_give_one_ranks_bits(tiny_of, groups):
    families = ("glm4_moe", "qwen3_next", "deepseek_v4")
    run = f"bfloat16:everything:data_parallel_size={groups}"
    assert_one_ranks_bits(*(f"{tiny_of(family)}:{run}" for family in families))


def test_other_drafters_give_one_ranks_bits(glm, draft):
    run = f"{glm}:bfloat16:everything:speculative="
    assert_one_ranks_bits(f"{run}self", f"{run}dflash:draft_model={draft}")


def test_int4_and_an_fp8_cache_give_one_ranks_bits(glm):
    assert_one_ranks_bits(f"{glm}:bfloat16:everything", quantization="int4", kv_cache_dtype="fp8")


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v4", "llama"])
def test_other_kinds_of_layer_give_one_ranks_bits(tiny_of, family):
    assert_one_ranks_bits(f"{tiny_of(family)}:bfloat16:everything")


@needs_gpu
def test_drills_are_caught_and_idleness_is_no_fault(glm):
    cases = [(kind, (RANKS - 1, 0)[n % 2]) for n, kind in enumerate(get_args(DrillKind))]
    drills = [f"--drill {kind}:{rank}:{2 * n + 1}" for n, (kind, rank) in enumerate(cases)]
    wanted = plain_tokens(glm, prompt(37), 20, device="cuda")
    with serve(glm, " ".join([MTP, "--step-timeout 3", *drills])) as server:
        ready = server.events("rank ready")[0]
        assert (ready["transport"], ready["graphs"]) == ("nccl", True)
        for _, rank in cases:
            with pytest.raises(openai.InternalServerError, match=f"Rank {rank} went"):
                server.tokens(prompt(37), 20)
            assert server.tokens(prompt(37), 20) == wanted
        assert server.metric("verdict_mismatches_total") == len(cases)
        time.sleep(15)  # Past the step timeout, and NCCL's own.
        assert server.tokens(prompt(37), 20) == wanted
        server.interrupt()


@needs_gpu
@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_lost_rank_does_not_leave_the_others_waiting_in_a_graph(glm, fault):
    with serve(glm, f"{MTP} --step-timeout 3") as server:
        make, cause = FAULTS[fault]
        expect_loud_end(server, partial(make, server, 1), cause.format(1), 3)
