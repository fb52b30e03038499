"""The routed return gives the all-reduce's bits, also when it overflows, and checks its bytes."""

import json

import pytest
import torch
from msgspec.structs import replace

from lockstep.collectives import routed_return
from lockstep.collectives.order import Kind
from lockstep.ranks.options import Drill
from lockstep.scheduler.request import ErrorCode
from tests.ranks.crosscheck.test_faults import GREEDY, blame_of
from tests.ranks.preflight.plans import planned
from tests.support.cluster import Cluster
from tests.support.faults import damage_collective
from tests.support.rig import Rig, alone, workload
from tests.support.selection import quick_if


def routed(folder, ranks, groups, variation=None, **options):
    options = {"dtype": "bfloat16", "expert_return": "routed"} | options
    return Cluster(folder, ranks, variation, data_parallel_size=groups, **options)


@pytest.mark.parametrize(
    ("family", "ranks", "groups", "dtype"),
    [
        ("glm4_moe", 4, 2, "bfloat16"),
        ("gpt_oss", 3, 3, "float32"),
        *(quick_if(False, f, 2, 2, "bfloat16") for f in ("nemotron_h", "deepseek_v4", "mistral")),
    ],
)
def test_it_gives_one_ranks_bits(tiny_of, family, ranks, groups, dtype):
    cluster = routed(tiny_of(family), ranks, groups, "everything", dtype=dtype)
    assert cluster.bits(workload()) == alone(str(tiny_of(family)), dtype)
    assert not any(cluster.decoder(0).evidence.layers[:, 5])  # No sum was sent.


def test_it_does_with_copies_of_experts_and_in_graphs(glm, tmp_path):
    rig = Rig(glm)
    rig.run(workload(2))
    (profile := tmp_path / "profile").write_text(
        json.dumps({"format": 1, "rows": rig.expert_load()})
    )
    cluster = routed(glm, 3, 3, "batched", expert_profile=str(profile), num_redundant_experts=4)
    cluster.use_graphs()
    assert cluster.bits(workload()) == alone(str(glm), "bfloat16")
    assert cluster.rigs[0].executor.runner.replays


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_next"])
@pytest.mark.parametrize("variation", ["everything", "not ahead"])
def test_an_overflow_costs_a_step_and_no_bit(tiny_of, monkeypatch, family, variation):
    monkeypatch.setattr(routed_return, "SKEW", 1.0)
    monkeypatch.setattr(routed_return, "DEVIATIONS", 0.5)
    monkeypatch.setattr("lockstep.scheduler.return_policy.MIN_PAUSE", 2)
    cluster = routed(tiny_of(family), 3, 3, variation)
    assert cluster.bits(workload()) == alone(str(tiny_of(family)), "bfloat16")
    stats = cluster.engine.scheduler.stats()
    assert stats.overflows > 1 and not stats.not_finite


@torch.inference_mode()
def test_the_models_own_nan_is_reported_after_one_more_try(granite):
    cluster = routed(granite, 2, 2)
    for rank in range(2):
        cluster.decoder(rank).embedding.scale = torch.inf
    assert cluster.run([GREEDY])["r"].failure.code is ErrorCode.NOT_FINITE
    assert cluster.engine.scheduler.stats().overflows == 1


@pytest.mark.parametrize("kernels", ["native", "torch"])
@pytest.mark.parametrize(("rank", "as_sent"), [(1, True), (0, False)], ids=["sent", "received"])
def test_a_damaged_output_names_its_rank_and_fails_only_its_sequence(
    granite, kernels, rank, as_sent
):
    cluster = routed(granite, 2, 2, kernels=kernels)
    damage_collective(cluster, rank, Kind.COMBINE, as_sent, nth=1)
    answers = cluster.run([replace(GREEDY, id=name) for name in "01"])
    assert blame_of(answers["0"]) == f"Rank {rank} went wrong in the exchange of outputs in layer 1"
    assert len(answers["1"].tokens) == 6


def test_a_rank_that_was_dispatched_wrong_ids_is_blamed_and_not_those_it_misleads(granite):
    cluster = routed(granite, 3, 3)
    moe = cluster.decoder(2).moes[1]
    dispatch = moe.dispatcher.dispatch

    def misrouted(rows):
        rows = dispatch(rows)()
        rows.expert_ids[0] = torch.tensor(moe.experts.shard)
        return lambda: rows

    moe.dispatcher.dispatch = misrouted
    answers = cluster.run([replace(GREEDY, id=name) for name in "012"]).values()
    blames = {blame_of(each) for each in answers if each.failure}
    assert blames == {"Rank 2 went wrong in the dispatch of layer 1"}


@pytest.mark.parametrize("kind", ["expert", "result"])
def test_a_faulty_expert_is_named_as_with_sums(granite, kind):
    answer = routed(granite, 2, 2, drill=(Drill(kind, 1, 1),)).run([GREEDY])["r"]
    assert blame_of(answer) == "Rank 1 went wrong in an expert of layer 1"


def test_by_default_only_steps_in_which_it_pays_are_routed():
    def min_rows(ranks, groups, **options):
        return planned(
            "V3", 1000, ranks, data_parallel_size=groups, **options
        ).sizes.thresholds.routed

    assert 1 < min_rows(64, 64) < min_rows(32, 32) < min_rows(16, 16)
    assert {min_rows(4, 4), min_rows(8, 8), min_rows(32, 1)} == {None}
    assert min_rows(64, 64, expert_return="all-reduce") is None
