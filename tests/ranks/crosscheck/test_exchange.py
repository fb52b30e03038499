"""The cross-check between simulated ranks, with real faults in one rank's data."""

import random

import pytest
import torch

from lockstep.collectives.group import Group
from lockstep.collectives.order import Disagreement, Kind
from lockstep.ranks.crosscheck.drills import Drills
from lockstep.ranks.engine import Engine
from lockstep.ranks.options import Drill
from lockstep.ranks.runner.model_runner import ModelRunner
from lockstep.ranks.step import Executor
from lockstep.ranks.tracing.flight_recorder import FlightRecorder
from lockstep.scheduler.request import ErrorCode, Request
from lockstep.scheduler.scheduler import Scheduler
from tests.simulation.model import VOCAB, Drafter, Model
from tests.simulation.network import InMemory, Network
from tests.support.fake_ranks import scheduler_config

MISMATCH = ErrorCode.VERDICT_MISMATCH


class Cluster:
    """Three ranks. The Nth request gets a wrong token on the Nth of `faulty_ranks`, unless None."""

    def __init__(self, faulty_ranks, **changes):
        config = scheduler_config(vocab_size=VOCAB, **changes)
        self._network, self._requests = Network(3, random.Random(0)), len(faulty_ranks)
        self.executors, self.tags, self.mismatches = [], [], []
        for rank in range(3):
            group = Group(rank, 3, InMemory(self._network, rank), self.tags.append)
            model = Model(group, config, draft_fails=lambda: False)
            mine = [Drill("token", rank, n) for n, at in enumerate(faulty_ranks, 1) if at == rank]
            drills = Drills(mine, model, config.block_size)
            self.executors.append(Executor(group, FlightRecorder(), self.mismatches.append))
            self.executors[-1].attach(ModelRunner(group, model, config), drills)
        self.engine = Engine(self.executors[0], Scheduler(config))
        self.endings = []

    @torch.inference_mode()
    def run(self, tokens=3):
        """Serve the requests one after another, and return how each ended."""
        self._tokens = tokens
        self._network.run([self._lead, *(each.run_worker for each in self.executors[1:])])
        return self.endings

    def _lead(self):
        for number in range(self._requests):
            self.engine.add_request(Request(str(number), [number] * 6, self._tokens))
            outputs = []
            while self.engine.has_unfinished_requests:
                outputs += self.engine.step().outputs
            self.endings.append(outputs[-1].finish_reason or outputs[-1].failure.code)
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
    (cluster := Cluster([None, 1])).run()
    assert cluster.mismatches == [5] * 3  # After three steps for the first request, and a prefill.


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
    (cluster := Cluster([None], runs_ahead=True)).run()
    assert [*dict.fromkeys((tag.step, tag.phase.name) for tag in cluster.tags)][2:6] == [
        (2, "ANNOUNCE"), (2, "VERIFY"), (1, "VERDICT"), (3, "ANNOUNCE"),
    ]  # fmt: skip


def test_a_failed_sequences_next_step_is_no_second_mismatch():
    (cluster := Cluster([2], runs_ahead=True)).run()
    assert (cluster.endings, cluster.mismatches) == ([MISMATCH], [2] * 3)
    assert cluster.engine.scheduler.stats().steps == 3


@pytest.mark.parametrize(("faulty_rank", "exchanges"), [(None, 3), (1, 3)])
def test_whole_results_travel_only_after_a_fault(faulty_rank, exchanges):
    """There are three sound steps, or a sound one and one that takes two exchanges."""
    (cluster := Cluster([faulty_rank])).run()
    assert sum(tag.kind is Kind.EXCHANGE for tag in cluster.tags) == 3 * exchanges


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_drafts_that_one_rank_gets_wrong_are_dropped_and_nothing_fails(runs_ahead):
    cluster = Cluster([None], runs_ahead=runs_ahead, max_proposed=1)
    model = cluster.executors[1].runner.decoder
    model.drafter = Drafter(lambda *inputs: [each ^ 1 for each in model._draft(*inputs)])
    assert cluster.run(tokens=12) == ["length"]
    assert cluster.engine.scheduler.stats().accepted_tokens == 0
