"""Real models in attention groups, with one rank's real data damaged."""

import pytest
import torch
from msgspec.structs import replace

from lockstep.collectives.order import Kind
from lockstep.model.kernels.types import PackedWeight
from lockstep.model.records import find_all
from lockstep.ranks.crosscheck.drills import validate_drills
from lockstep.ranks.options import Drill, Options
from lockstep.ranks.preflight.report import warnings
from tests.ranks.crosscheck.test_faults import DRILLS, GREEDY, SAMPLED, blame_of, explained
from tests.support.cluster import Cluster
from tests.support.rig import Rig
from tests.support.selection import quick_if


def one_for_each_group(request, groups):
    return [replace(request, id=str(group)) for group in range(groups)]


@pytest.mark.parametrize("graphs", [False, quick_if(False, True)])
def test_each_drill_is_blamed_on_its_rank_in_groups_of_three(glm, tmp_path, capsys, graphs):
    cases = [(kind, (1, 3, 5)[n % 3], (GREEDY, SAMPLED)[n % 2]) for n, kind in enumerate(DRILLS)]
    drills = tuple(Drill(kind, rank, 2 * n + 1) for n, (kind, rank, _) in enumerate(cases))
    options = {"speculative": "mtp", "num_drafts": 2, "enable_prefix_caching": False}
    cluster = Cluster(glm, 6, data_parallel_size=2, drill=drills, max_prefill_tokens=16, **options)
    if graphs:
        cluster.use_graphs()
    sound = Rig(glm, **options)
    layer = len(cluster.decoder(0).stack.layers) - 1
    for kind, rank, request in cases:
        expected = sound.run([request])["r"].tokens
        answers = cluster.run(one_for_each_group(request, 2)).values()
        blames = {blame_of(answer) for answer in answers if answer.failure}
        assert blames == {f"Rank {rank} went wrong in {DRILLS[kind].format(layer)}"}
        assert all(answer.tokens == expected[: len(answer.tokens)] for answer in answers)
        assert blames.pop() in explained(cluster, tmp_path, capsys, steps=12)


@pytest.mark.parametrize(
    ("ranks", "kind", "expected"),
    [
        (2, "router", "Rank 1 went wrong in the router of layer 1"),
        (2, "sum", "No rank can be blamed, but data was damaged between the ranks in the sum"),
        (4, "sum", "Rank 1 went wrong in the sum over experts of layer 1"),
        (2, "state", "Rank 1 went wrong in attention, at or before layer 0"),
        (2, "result", "Rank 1 went wrong in an expert of layer 1"),
        (4, "token", "Rank 1 went wrong in the sampler"),
    ],
)
def test_what_groups_of_one_or_two_can_tell(granite, ranks, kind, expected):
    cluster = Cluster(granite, ranks, data_parallel_size=2, drill=(Drill(kind, 1, 1),))
    answers = cluster.run(one_for_each_group(GREEDY, 2)).values()
    (failed,) = [answer for answer in answers if answer.failure]
    assert blame_of(failed).startswith(expected)


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_start_up_warns_of_groups_whose_caches_nothing_checks(granite, kernels):
    plan = Cluster(granite, 2, data_parallel_size=2, kernels=kernels).rigs[0].plan
    assert ("nothing checks its KV cache" in "".join(warnings(plan))) == (kernels == "torch")


def test_a_drill_that_the_kernels_of_torch_cannot_see_is_refused():
    options = Options(data_parallel_size=2, drill=(Drill("state", 1, 1),))
    assert "needs the native or the Triton kernels" in validate_drills(options, 2, False)
    assert validate_drills(options, 2) is validate_drills(options, 4, False) is None


@pytest.mark.parametrize("before", [True, False], ids=["as sent", "as received"])
@pytest.mark.parametrize("byte", [0, -1], ids=["value", "position"])
def test_a_damaged_dispatch_fails_the_sequence_whose_row_it_was(granite, before, byte):
    cluster = Cluster(granite, 3, data_parallel_size=3)
    transport = cluster.rigs[1].executor.group.tensors
    all_gather, left = transport.all_gather, [1]

    def damaging(tag, tensor):
        is_due = tag.kind is Kind.DISPATCH and tag.step == 2 and left and left.pop()
        if is_due and before:
            tensor.view(-1)[byte] ^= 128
        gathered = all_gather(tag, tensor)
        if is_due and not before:
            gathered[2].view(-1)[byte] ^= 128
        return gathered

    transport.all_gather = damaging
    answers = cluster.run(one_for_each_group(GREEDY, 3))
    assert blame_of(answers.pop("1" if before else "2")).endswith("in the dispatch of layer 0")
    assert [len(answer.tokens) for answer in answers.values()] == [6, 6]


@pytest.mark.parametrize("kernels", ["native", "torch", quick_if(False, "triton")])
@torch.inference_mode()
def test_a_damaged_weight_of_attention_fails_only_its_groups_sequences(granite, kernels):
    cluster = Cluster(granite, 2, data_parallel_size=2, kernels=kernels, max_seq_len=16)
    next(find_all(PackedWeight, cluster.decoder(1).mixers[2])).data[0, 0] += 1
    answers = cluster.run(one_for_each_group(replace(GREEDY, prompt=[5], max_tokens=1), 2))
    assert len(answers["0"].tokens) == 1
    assert blame_of(answers["1"]) == "Rank 1 went wrong in attention, at or before layer 2"
