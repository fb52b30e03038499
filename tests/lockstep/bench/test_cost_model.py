"""The cost model counts what real ranks send, and what DeepSeek-V3 is known to weigh."""

import json

import pytest

from lockstep.bench.context import BenchContext
from lockstep.bench.cost_model import CostModel, Device, Load
from lockstep.bench.host_time import host_time
from lockstep.bench.run import SUITES
from lockstep.bench.scale import DEEPSEEK_V3
from lockstep.collectives.order import Kind
from lockstep.scheduler.request import Request
from tests.support.cluster import Cluster

ON_HOST = (Kind.BROADCAST, Kind.EXCHANGE)


@pytest.mark.parametrize(("ranks", "groups"), [(2, 1), (3, 3), (4, 2)])
def test_it_lists_the_collectives_of_a_real_step(glm, ranks, groups):
    cluster, tags = Cluster(glm, ranks, data_parallel_size=groups), []
    cluster.rigs[1].executor.group._on_collective = tags.append
    for rig in cluster.rigs:  # The rig's own record of the logits takes a collective.
        del rig.executor.runner.verify
        rig._last_logits = [0] * 5
    cluster.run([Request(str(n), [n], 2) for n in range(5)])
    found = [(tag.kind, tag.size) for tag in tags if tag.step == 2 and tag.kind not in ON_HOST]
    assert found == CostModel(glm).collectives(Load(ranks, groups, streams=5, context=2))


def test_deepseek_takes_its_published_operations_and_bytes(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3))
    model, one_token = CostModel(tmp_path), Load(1, 1, streams=1, context=1)
    flops = sum(model.device_time(one_token, Device(float("inf"), 1, 1, 0)))
    assert flops == pytest.approx(2 * 37e9, rel=0.02)  # It has 37 billion active parameters.
    assert model.stored.weights(0, 1) == pytest.approx(671e9, rel=0.02)


def test_the_simulated_step_counts_what_all_ranks_would_exchange():
    small, large = (host_time(8, 4, sequences, num_layers=3) for sequences in (8, 40))
    assert large.exchanged_bytes - small.exchanged_bytes == pytest.approx(32 * 10, abs=32)
    assert host_time(32, 32, 4096, num_layers=61).exchanged_bytes < 50_000


@pytest.mark.slow
def test_the_suites_run(granite, monkeypatch):
    monkeypatch.setattr("lockstep.bench.groups.CONTEXT", 256)
    monkeypatch.setattr("lockstep.bench.host_time.STEPS", 8)
    monkeypatch.setattr("lockstep.bench.scale.WORKLOADS", ((1, 32), (4, 32), (2, 128)))
    tables = {}
    for name in ("groups", "scale", "placement"):
        bench = BenchContext(str(granite), 2, 1, None, None, None)
        with bench.stack:
            tables[name] = [len(table.rows) for table in SUITES[name](bench)]
    assert (tables["groups"], tables["scale"]) == ([3, 6], [2, 1, 12, 9]) and tables["placement"]
