"""The real scheduler, with made-up ranks whose steps take a known and noisy time."""

import random

import pytest

from lockstep.scheduler.request import Request
from lockstep.scheduler.scheduler import Scheduler
from tests.support.fake_ranks import entries_of, results_of, scheduler_config

TOKENS = 1500


def speed(
    acceptance,
    growth,
    pass_cost=0.0,
    max_drafts=4,
    streams=1,
    adaptive=True,
    block_drafter=False,
    step_seconds=0.01,
):
    """Return the speed-up over no drafts. With no `pass_cost`, an n-gram proposer drafts."""
    rng, settings = random.Random(0), {"max_seq_len": 2000, "num_blocks": 8000, "token_budget": 200}
    settings |= {
        "max_batch_size": streams,
        "max_proposed": max_drafts * bool(pass_cost),
        "block_drafter": block_drafter,
    }

    def guess(count):
        return [int(rng.random() > acceptance) for _ in range(count)]  # The true token is always 0.

    lookup = None if pass_cost else lambda: lambda tokens, pending: guess(max_drafts)
    scheduler = Scheduler(scheduler_config(**settings, adaptive_drafts=adaptive), lookup)
    for stream in range(streams):
        scheduler.add_request(Request(str(stream), [1], TOKENS))
    spent, machine = 0.0, 1.0
    while not scheduler.idle:
        entries = entries_of(step := scheduler.schedule())
        depth = max(entry.num_to_propose for entry in entries)
        rows = sum(entry.num_rows for entry in entries) / len(entries)
        cost = rows**growth + pass_cost * (min(depth, 1) if block_drafter else depth)
        spent += cost * len(entries)
        machine = rng.choice([0.5, 1, 2]) if rng.random() < 0.02 else machine
        scheduler.record_step_time(
            step,
            step_seconds * cost * machine * rng.uniform(0.9, 1.1) * (1 + 5 * (rng.random() < 0.01)),
        )
        drafts = (e.sequence.drafts[: e.num_drafts] for e in entries)
        tokens = [[0] * ([*each, 1].index(1) + 1) for each in drafts]
        scheduler.update(step, results_of(step, tokens, [guess(e.num_to_propose) for e in entries]))
    return streams * TOKENS / spent


@pytest.mark.parametrize(
    "case",
    [
        {"acceptance": 0.1, "growth": 0.6},
        {"acceptance": 0.45, "growth": 0.6},
        {"acceptance": 0.7, "growth": 0.85, "streams": 8},
        {"acceptance": 0.3, "growth": 0.6, "pass_cost": 0.05},
        {"acceptance": 0.9, "growth": 0.6, "pass_cost": 0.7},
        {"acceptance": 0.3, "growth": 0.3, "pass_cost": 0.6, "block_drafter": True},
    ],
)
def test_a_drafter_that_loses_is_dropped(case):
    assert speed(**case, adaptive=False) < 0.9
    assert speed(**case) > 0.97


@pytest.mark.parametrize(
    "case",
    [
        {"acceptance": 0.97, "growth": 0.5},
        {"acceptance": 0.6, "growth": 0.15},
        {"acceptance": 0.9, "growth": 0.3, "streams": 8},
        {"acceptance": 0.85, "growth": 0.2, "pass_cost": 0.05},
        {"acceptance": 0.6, "growth": 0.2, "pass_cost": 0.15},
        {"acceptance": 0.9, "growth": 0.2, "pass_cost": 0.4, "block_drafter": True},
    ],
)
def test_one_that_pays_comes_near_its_best_fixed_number_of_drafts(case):
    best = max(speed(**case, max_drafts=max_drafts, adaptive=False) for max_drafts in (1, 2, 4))
    assert best > 1.15
    assert speed(**case) > 0.94 * best


def test_drafts_do_not_make_a_slow_batchs_steps_much_slower():
    copying = {"acceptance": 1.0, "growth": 0.5}
    unlimited = speed(**copying, streams=8)
    assert speed(**copying, streams=8, step_seconds=0.5) < 1.4 < 2 < unlimited
    assert speed(**copying, streams=1, step_seconds=0.5) == pytest.approx(unlimited, rel=0.05)
