"""What can be known of the step on a GPU without one."""

import pytest
import torch

from lockstep.collectives.order import Kind
from lockstep.collectives.rank_info import RankInfo
from lockstep.model.errors import ModelError
from lockstep.model.evidence.fields import LayerField, RowField
from lockstep.model.kernels.reference.ops import TorchKernels
from lockstep.model.loading.build import BuildOptions
from lockstep.ranks.startup import devices
from tests.support.graphs import Replayed
from tests.support.rig import alone, varied, workload

pytest.importorskip("triton")
from tests.support.meta import META, LaunchRecorder, run_step, with_dflash


def result_size(layers):
    """Evidence for the layers and two sequences, three tokens, and two verdicts with two drafts."""
    return 2 * ((layers + 1) * len(LayerField) + 2 * len(RowField)) + 3 + 2 * 5


@pytest.mark.parametrize("back_end", [TorchKernels, LaunchRecorder])
def test_an_armed_step_needs_no_value_on_the_host(back_end):
    """A read, a shape that depends on data, or a tensor left on the host would each raise."""
    results, group = run_step(back_end(META, torch.bfloat16), "glm4_moe")
    assert results.is_meta
    assert results.shape == (result_size(layers=1),)
    assert [tag.kind for tag in group.trace] == [Kind.SUM, Kind.GATHER] * 3


@pytest.mark.parametrize("back_end", [TorchKernels, LaunchRecorder])
def test_sampling_needs_no_value_on_the_host_either(back_end):
    results, group = run_step(back_end(META, torch.bfloat16), "glm4_moe", sampled=True)
    assert results.is_meta
    assert [tag.kind for tag in group.trace[2:5]] == [Kind.BROADCAST, Kind.SCATTER, Kind.GATHER]


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3", "qwen3_next"])
def test_attention_groups_need_no_value_on_the_host(family):
    options = {"sampled": True, "build_options": BuildOptions("auto", num_redundant_experts=2)}
    results, group = run_step(LaunchRecorder(META, torch.bfloat16), family, groups=2, **options)
    assert results.is_meta
    assert [tag.kind for tag in group.trace[:2]] == [Kind.DISPATCH, Kind.COMBINE]


@pytest.mark.parametrize(
    "build_options", [BuildOptions("self"), with_dflash()], ids=["self", "dflash"]
)
def test_no_drafter_needs_a_value_on_the_host(build_options):
    results, _ = run_step(
        LaunchRecorder(META, torch.bfloat16), "granitemoe", build_options=build_options
    )
    assert results.shape == (result_size(layers=2),)


@pytest.mark.parametrize("rollback_states", [0, 2])
def test_undoing_drafts_needs_no_value_on_the_host(rollback_states):
    ops = LaunchRecorder(META, torch.bfloat16)
    assert run_step(ops, "qwen3_next", rollback_states)[0].is_meta
    assert [kernel.__name__ for kernel, *_ in ops.launches].count("recurrent_scan") == 2


@pytest.mark.parametrize(
    "variation",
    [
        pytest.param("batched", marks=pytest.mark.slow),
        pytest.param("four drafts", marks=pytest.mark.slow),
        "everything, replayed",
    ],
)
def test_padding_to_a_graphs_size_changes_no_bit(tiny, variation):
    rig = varied(tiny, "bfloat16", variation, max_batch_size=6)
    eager = rig.executor.runner
    graphs = Replayed(
        eager.group, eager.decoder, rig.scheduler.config, rig.plan.sizes.inputs.max_drafts
    )
    rig.use(graphs)
    graphs.replays = 0
    assert rig.bits(workload()) == alone(str(tiny), "bfloat16")
    assert graphs.replays > 20
    unpadded = varied(tiny, "bfloat16", variation, max_batch_size=6)
    unpadded.run(workload())
    assert rig.scheduler.stats() == unpadded.scheduler.stats()


@pytest.mark.parametrize("method", ["auto", "self", "dflash"])
def test_graphs_serve_each_drafter_and_one_that_pauses(glm, draft, method):
    options = {"speculative": method} | ({"draft_model": str(draft)} if method == "dflash" else {})
    rigs = [varied(glm, "bfloat16", "four drafts", max_batch_size=6, **options) for _ in range(2)]
    eager = rigs[0].executor.runner
    rigs[0].use(Replayed(eager.group, eager.decoder, eager.scheduler_config, 4))
    assert rigs[0].bits(workload()) == rigs[1].bits(workload())
    assert rigs[0].scheduler.stats() == rigs[1].scheduler.stats()


@pytest.mark.parametrize(
    ("name", "gpus", "expected"),
    [("auto", 0, "cpu"), ("auto", 4, "cuda:1"), ("cuda", 2, "cuda:1"), ("cpu", 4, "cpu")],
)
def test_a_rank_takes_the_gpu_of_its_local_rank(monkeypatch, name, gpus, expected):
    bound = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", bound.append)
    rank_info = RankInfo(rank=3, world_size=4, local_rank=1, local_world_size=2)
    assert str(devices.choose_device(name, rank_info)) == expected
    assert bound == ([] if expected == "cpu" else [1])


@pytest.mark.parametrize(("name", "gpus"), [("auto", 1), ("cuda", 0)])
def test_more_ranks_than_gpus_are_refused(monkeypatch, name, gpus):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(ModelError, match=rf"2 rank\(s\) but torch sees {gpus} CUDA"):
        devices.choose_device(name, RankInfo(0, 2, 0, 2))
