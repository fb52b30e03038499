"""A prompt's chunks shrink as its context grows."""

from lockstep.scheduler.prefill_budget import attended_positions, chunk_length
from lockstep.scheduler.request import Request
from lockstep.scheduler.scheduler import Scheduler
from tests.support.fake_ranks import FakeRanks, scheduler_config


def test_a_chunk_is_the_longest_that_fits_and_is_never_empty():
    for start in range(30):
        for budget in range(200):
            fitting = [n for n in range(30) if sum(range(start + 1, start + n + 1)) <= budget]
            assert chunk_length(start, budget) == max(*fitting, 1)
            assert attended_positions(start, budget) == sum(range(start + 1, start + budget + 1))


def chunks(lengths, attention_budget):
    """Return each step's chunks, as (the prompt's number, rows), for prompts of these lengths."""
    config = scheduler_config(attention_budget=attention_budget, prefix_caching=False)
    ranks, steps = FakeRanks(Scheduler(config)), []
    for number, length in enumerate(lengths):
        ranks.add(Request(str(number), [1] * length, 1))
    while not ranks.scheduler.idle:
        steps.append([(int(each.request_id), len(each.tokens)) for each in ranks.step().entries])
    return steps


def test_no_prompt_starts_behind_one_that_was_cut_short():
    assert chunks([30, 8], 140) == [[(0, 16)], [(0, 7)], [(0, 5)], [(0, 2), (1, 8)]]


def test_the_prompts_of_a_step_share_the_budget():
    assert chunks([4, 4, 4], 20) == [[(0, 4), (1, 4)], [(2, 4)]]
    assert chunks([4, 4], 16) == [[(0, 4), (1, 3)], [(1, 1)]]
