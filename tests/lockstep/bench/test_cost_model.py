"""The cost model counts what real ranks send, and what DeepSeek-V3 is known to weigh."""

import json
import math

import pytest

from lockstep.bench.context import BenchContext
from lockstep.bench.host_time import host_time
from lockstep.bench.run import SUITES
from lockstep.bench.scale import DEEPSEEK_V3, sizer_of
from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.collectives.order import Kind
from lockstep.ranks.cost.devices import Device
from lockstep.ranks.cost.model import Load, collectives, combined_bytes, device_time
from lockstep.scheduler.request import Request
from tests.support.cluster import Cluster

ON_HOST = (Kind.BROADCAST, Kind.EXCHANGE)


@pytest.mark.parametrize(
    ("ranks", "groups", "options"),
    [
        (3, 1, {}),
        (3, 3, {}),
        (4, 2, {}),
        (4, 2, {"expert_return": "routed"}),
        (2, 2, {"enable_dbo": True, "kernels": "torch"}),
    ],
)
def test_it_lists_the_collectives_of_a_real_step(glm, ranks, groups, options):
    cluster, tags = Cluster(glm, ranks, data_parallel_size=groups, **options), []
    cluster.rigs[1].executor.group._on_collective = tags.append
    for rig in cluster.rigs:  # The rig's own record of the logits takes a collective.
        del rig.executor.runner.verify
        rig._last_logits = [0] * 5
    cluster.run([Request(str(n), [n], 2) for n in range(5)])
    found = [(tag.kind, tag.size) for tag in tags if tag.step == 2 and tag.kind not in ON_HOST]
    inputs = cluster.rigs[0].plan.sizes.inputs
    load = inputs.thresholds.applied_to(Load(inputs.groups, streams=5, context=2))
    assert sorted(found) == sorted(collectives(inputs.model, load))


@pytest.fixture
def deepseek(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3))
    return sizer_of(tmp_path, "triton")


def test_deepseek_takes_its_published_operations_and_bytes(deepseek):
    one_token, adder = Load(AttentionGroups(), 1, 1), Device(math.inf, 1, 1, True, 0, 1, 0)
    flops = sum(device_time(deepseek(), one_token, adder))
    assert flops == pytest.approx(2 * 37e9, rel=0.02)  # It has 37 billion active parameters.
    assert deepseek().weights(0, 1) == pytest.approx(671e9, rel=0.02)


def test_a_gpu_splits_deepseeks_large_matrices_but_not_its_shared_experts(deepseek):
    # Each layer gathers its heads and their projection, and each of three dense ones twice more.
    assert len(deepseek(8).footprint.gathered_bytes) == 2 * 61 + 2 * 3


def test_deepseeks_outputs_come_back_in_under_300_kb_on_32_ranks(deepseek):
    def bytes_for_each_token(routed_return):
        return combined_bytes(deepseek(), Load(AttentionGroups(32, 1), 32 * 128, 1, routed_return))

    assert bytes_for_each_token(False) == 31 * 7168 * 8
    assert 115e3 < bytes_for_each_token(True) < 300e3


def test_the_simulated_step_counts_what_all_ranks_would_exchange():
    small, large = (host_time(8, 4, sequences, num_layers=3) for sequences in (8, 40))
    assert large.exchanged_bytes - small.exchanged_bytes == pytest.approx(32 * 10, abs=32)
    assert host_time(32, 32, 4096, num_layers=61).exchanged_bytes < 50_000


@pytest.mark.slow
def test_the_suites_run(granite, monkeypatch):
    monkeypatch.setattr("lockstep.bench.groups.CONTEXT", 256)
    monkeypatch.setattr("lockstep.bench.host_time.STEPS", 8)
    monkeypatch.setattr("lockstep.bench.scale.WORKLOADS", ((4, 32),))
    monkeypatch.setattr("lockstep.bench.scale.GPUS", (32,))
    tables = {}
    for name in ("groups", "scale", "placement"):
        bench = BenchContext(str(granite), 2, 1, None, None, None)
        with bench.stack:
            tables[name] = [len(table.rows) for table in SUITES[name](bench)]
    assert (tables["groups"], tables["scale"]) == ([3, 6], [2, 1, 2, 3]) and tables["placement"]
