"""The cross-check between simulated ranks, with real faults in one rank's data."""

import random

import pytest
import torch

from lockstep.collectives.group import Group
from lockstep.collectives.order import Disagreement
from lockstep.ranks.crosscheck.drills import Drills
from lockstep.ranks.engine import Engine
from lockstep.ranks.options import Drill
from lockstep.ranks.runner.model_runner import ModelRunner
from lockstep.ranks.step import Executor
from lockstep.ranks.tracing.flight_recorder import FlightRecorder
from lockstep.scheduler.request import ErrorCode, Request
from lockstep.scheduler.scheduler import Scheduler
from tests.simulation.model import VOCAB, Model
from tests.simulation.network import InMemory, Network
from tests.support.fake_ranks import scheduler_config

MISMATCH = ErrorCode.VERDICT_MISMATCH


class Cluster:
    """Three ranks. The Nth request gets a wrong token on the Nth of `faulty_ranks`, unless None."""

    def __init__(self, faulty_ranks):
        config = scheduler_config(vocab_size=VOCAB)
        self._network, self._requests = Network(3, random.Random(0)), len(faulty_ranks)
        self.executors = []
        for rank in range(3):
            group = Group(rank, 3, InMemory(self._network, rank))
            model = Model(group, config, draft_fails=None)
            mine = [Drill("token", rank, n) for n, at in enumerate(faulty_ranks, 1) if at == rank]
            drills = Drills(mine, model, config.block_size)
            self.executors.append(Executor(group, FlightRecorder()))
            self.executors[-1].attach(ModelRunner(group, model, config), drills)
        self.engine = Engine(self.executors[0], Scheduler(config))
        self.endings = []

    @torch.inference_mode()
    def run(self):
        """Serve the requests one after another, and return how each ended."""
        self._network.run([self._lead, *(each.run_worker for each in self.executors[1:])])
        return self.endings

    def _lead(self):
        for number in range(self._requests):
            self.engine.add_request(Request(str(number), [number] * 6, 3))
            while self.engine.has_unfinished_requests:
                (output,) = self.engine.step().outputs
            self.endings.append(output.finish_reason or output.failure.code)
            self.engine.check_health()
        self.engine.stop_workers()


def test_the_fifth_mismatch_in_a_row_stops_the_server():
    cluster = Cluster([2] * 6)
    with pytest.raises(Disagreement, match="rank 2 failed the cross-check in 5 steps") as caught:
        cluster.run()
    assert caught.value.faulty_rank == 2
    assert cluster.endings == [MISMATCH] * 5


def test_an_answered_request_clears_the_strikes():
    assert Cluster([2] * 4 + [None] + [2] * 4).run() == [MISMATCH] * 4 + ["length"] + [MISMATCH] * 4


def test_each_rank_has_its_own_strikes():
    assert Cluster([2, 0] * 4).run() == [MISMATCH] * 8


def test_a_fault_that_comes_and_goes_stops_the_server_unless_it_is_rare(monkeypatch):
    with pytest.raises(Disagreement, match="rank 0 failed the cross-check in 20 of the last 10000"):
        Cluster([0, None] * 20).run()
    monkeypatch.setattr("lockstep.ranks.crosscheck.strikes.WINDOW_STEPS", 90)
    assert Cluster([0, None] * 20).run() == [MISMATCH, "length"] * 20


def test_every_rank_reports_the_step_of_a_mismatch():
    cluster, reported = Cluster([None, 1]), []
    for executor in cluster.executors:
        executor.cross_check.on_mismatch = reported.append
    cluster.run()
    assert reported == [5] * 3  # Three steps for the first request, and the second's prefill.


@pytest.mark.parametrize("row", range(6))
def test_a_drift_in_any_prompt_row_is_seen_though_no_token_changes(row):
    cluster = Cluster([None])
    ops = cluster.executors[2].runner.ops.evidence
    fingerprint = ops.fingerprint

    def after_a_drift(evidence, positions, residual, hidden):
        residual[row:][:1] += 1
        return fingerprint(evidence, positions, residual, hidden)

    ops.fingerprint = after_a_drift
    assert cluster.run() == [MISMATCH]
    assert cluster.engine.scheduler.stats().steps == 1


def test_collectives_are_tagged_with_their_step():
    cluster, steps = Cluster([None]), []
    cluster.executors[1].group.on_collective = lambda tag: steps.append(tag.step)
    cluster.run()
    assert {2, 3} <= set(steps)
    assert steps == sorted(steps)
