"""Prompt chunks that are sized by time. The steps' times are made up."""

import pytest

from lockstep.scheduler.prefill_pacer import MAX_SLOWDOWN, UNNOTICED_SECONDS
from lockstep.scheduler.request import Request
from lockstep.scheduler.scheduler import Scheduler
from tests.support.fake_ranks import FakeRanks, scheduler_config

MIN_ROWS, BUDGET, PROMPT = 8, 200, 900


def chunks(decode_seconds, row_seconds, stream=True, min_paced_rows=MIN_ROWS):
    """Return the chunks of a long prompt, which arrives while a `stream` decodes or alone."""
    config = scheduler_config(
        max_seq_len=1000, num_blocks=500, token_budget=BUDGET, min_paced_rows=min_paced_rows
    )
    ranks = FakeRanks(Scheduler(config))

    def step():
        plan = ranks.step()
        rows = sum(len(entry.tokens) for entry in plan.entries)
        ranks.scheduler.record_step_time(plan.step, decode_seconds + rows * row_seconds)
        return rows

    if stream:
        ranks.add(Request("stream", [1], 500))
        for _ in range(3):
            step()
    ranks.add(Request("long", [2] * PROMPT, 1))
    found = []
    while sum(found) < PROMPT:
        found.append(step())
    return found[:-1]  # The last is what remains.


@pytest.mark.parametrize(
    ("decode_seconds", "row_seconds", "step_seconds"),
    [(0.05, 0.002, MAX_SLOWDOWN * 0.05), (0.005, 0.001, UNNOTICED_SECONDS)],
)
def test_chunks_grow_until_a_step_takes_its_allowance(decode_seconds, row_seconds, step_seconds):
    seconds = [decode_seconds + rows * row_seconds for rows in chunks(decode_seconds, row_seconds)]
    assert 0.95 * step_seconds < seconds[-1] <= max(seconds) <= step_seconds


def test_chunks_stay_between_the_minimum_and_the_budget():
    assert set(chunks(0.05, row_seconds=1.0)) == {MIN_ROWS}
    assert max(chunks(0.001, row_seconds=1e-6)) == BUDGET - 1


def test_a_prompt_is_not_slowed_if_nobody_waits_or_pacing_is_off():
    assert set(chunks(0.05, 0.002, stream=False)) == {BUDGET}
    assert set(chunks(0.05, 0.002, min_paced_rows=None)) == {BUDGET - 1}
