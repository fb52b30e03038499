"""A prompt's chunks shrink as its context grows."""

import pytest

from lockstep.scheduler.prefill_budget import attended_positions, canonical_rows, chunk_length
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


@pytest.mark.parametrize(
    ("rows", "is_cut", "expected"),
    [(64, True, 64), (100, True, 64), (100, False, 100), (130, False, 128), (230, False, 230),
     (300, False, 256), (600, True, 600)],
)  # fmt: skip
def test_a_step_fills_a_graph_unless_a_little_padding_saves_a_step(rows, is_cut, expected):
    assert canonical_rows(rows, (1, 2, 4, 8, 16, 32, 64, 128, 256, 512), is_cut) == expected


def test_a_prompts_tail_runs_in_the_graphs_sizes_beside_a_stream():
    sizes = {"max_seq_len": 2000, "num_blocks": 600, "token_budget": 1024}
    ranks = FakeRanks(Scheduler(scheduler_config(**sizes, graph_sizes=(64, 128, 256, 512))))
    ranks.add(Request("stream", [1], 9))
    ranks.step()
    ranks.add(Request("prompt", [2] * (1023 + 430), 1))
    assert [sum(e.num_rows for e in ranks.step().entries) for _ in range(4)] == [1024, 256, 128, 49]
