"""A step in two halves gives the whole step's results, with its collectives as late as can be."""

import pytest
import torch
from msgspec.structs import replace

from lockstep.collectives.order import Kind
from lockstep.scheduler.request import Request
from tests.ranks.crosscheck.test_faults import GREEDY, blame_of
from tests.ranks.preflight.plans import planned
from tests.simulation.network import InMemory
from tests.support.cluster import Cluster
from tests.support.faults import damage_collective
from tests.support.rig import Rig, prompt, workload
from tests.support.selection import needs, quick_if


class Late(InMemory):
    """A deferred collective neither reads nor writes until it is waited for."""

    defers, deferred = False, None

    def defer_next(self):
        self.defers = True

    def wait(self):
        collective, self.defers, self.deferred = self.deferred, False, None
        if collective:
            collective()

    def _enqueue(self, collective):
        defers = self.defers
        self.wait()
        self.deferred = collective
        if not defers:
            self.wait()

    def all_gather_in_place(self, *arguments):
        self._enqueue(lambda: InMemory.all_gather_in_place(self, *arguments))

    def reduce_scatter(self, *arguments):
        self._enqueue(lambda: InMemory.reduce_scatter(self, *arguments))

    def all_to_all(self, tag, rows, counts, rank):
        out = rows.new_zeros(len(counts), counts[rank], rows.shape[1])
        self._enqueue(lambda: out.copy_(InMemory.all_to_all(self, tag, rows, counts, rank)))
        return out


@pytest.fixture(autouse=True)
def late_collectives(monkeypatch):
    monkeypatch.setattr("tests.support.cluster.InMemory", Late)


def halved(folder, ranks=2, groups=2, variation=None, **options):
    options = {"kernels": "torch", "dtype": "float32", "enable_dbo": True} | options
    return Cluster(folder, ranks, variation, data_parallel_size=groups, **options)


@pytest.mark.parametrize(
    ("family", "ranks", "way"),
    [
        ("glm4_moe", 2, "routed"),
        quick_if(False, "deepseek_v3", 4, "all-reduce"),
        quick_if(False, "glm_moe_dsa", 2, "all-reduce"),
    ],
)
def test_it_gives_the_whole_steps_logits_and_routing(tiny_of, family, ranks, way):
    options = {"expert_return": way, "enable_return_routed_experts": True}
    requests = workload(5)[:5]
    clusters = (
        halved(tiny_of(family), ranks, 2, "everything", enable_dbo=is_on, **options)
        for is_on in (True, False)
    )
    ours, whole = (cluster.run(requests) for cluster in clusters)
    for name, answer in whole.items():
        assert (ours[name].failure, ours[name].tokens) == (None, answer.tokens)
        assert ours[name].routed_experts == answer.routed_experts and any(answer.routed_experts)
        torch.testing.assert_close(ours[name].logits, answer.logits, atol=1e-4, rtol=0)


@pytest.mark.slow
@needs("a machine without a GPU", not torch.cuda.is_available())
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_on_the_triton_kernels_the_bits_are_one_ranks(granite):
    options = {"kernels": "triton", "dtype": "float32", "max_seq_len": 16}
    requests = [Request("a", prompt(3), 1), Request("b", prompt(2, seed=1), 1)]
    cluster = halved(granite, expert_return="routed", **options)
    assert cluster.bits(requests) == Rig(granite, **options).bits(requests)


def test_each_collective_is_waited_for_only_after_the_other_half_has_computed(granite):
    cluster, events = halved(granite, expert_return="all-reduce"), []
    transport, ops = cluster.rigs[0].executor.group.tensors, cluster.decoder(0).stack.ops

    def note(owner, name, letter):
        function = getattr(owner, name)
        setattr(owner, name, lambda *arguments: (events.append(letter), function(*arguments))[1])

    note(ops, "attend", "A")
    note(ops, "experts", "E")
    note(transport, "all_gather", "-")  # Where a collective really takes place.
    cluster.run([Request("r", prompt(4), 1)])
    assert "".join(events).startswith("AA-E-E-A-A-E-E-")


@pytest.mark.parametrize("half", [0, 1])
def test_a_fault_in_a_half_fails_only_the_sequence_of_that_row(granite, half):
    cluster = halved(granite, expert_return="routed")
    damage_collective(cluster, 1, Kind.COMBINE, as_sent=True, nth=2 + half)
    answers = cluster.run([replace(GREEDY, id=name) for name in "0123"])
    blames = {name: blame_of(each) for name, each in answers.items() if each.failure}
    assert blames == {"02"[half]: "Rank 1 went wrong in the exchange of outputs in layer 1"}


def test_by_default_only_steps_with_much_to_hide_are_halved():
    def min_rows(ranks, groups, **options):
        return planned(
            "V3", 1000, ranks, data_parallel_size=groups, **options
        ).sizes.thresholds.halved

    assert 16 < min_rows(32, 32) <= 128 < min_rows(8, 8)
    assert {min_rows(8, 1), min_rows(32, 32, enable_dbo=False)} == {None}
    assert min_rows(8, 8, enable_dbo=True) == 2
