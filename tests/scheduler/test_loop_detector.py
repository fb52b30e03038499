import random
from collections import Counter

import pytest

from lockstep.scheduler.config import StateLayout
from lockstep.scheduler.loop_detector import loop_period
from lockstep.scheduler.reasoning import ReasoningParams
from lockstep.scheduler.request import Request, SamplingParams
from lockstep.scheduler.scheduler import Scheduler
from tests.support.fake_ranks import FakeRanks, scheduler_config

END, OPEN, CLOSE = 0, 3, 4
SENTENCE_ENDS = frozenset({END})


@pytest.mark.parametrize(
    ("tokens", "period"),
    [
        ([1, 2] * 3, 2),
        ([7] * 6, 2),
        ([7] * 5, None),
        ([2, 1, 2, 1, 2], None),
        ([9, 2, 3, *[1, 2, 3] * 2], None),
        ([*range(64)] * 3, 64),
        ([*range(65)] * 3, None),
    ],
)
def test_a_loop_is_three_repeats_of_2_to_64_tokens(tokens, period):
    assert loop_period(tokens, len(tokens)) == period
    assert loop_period(tokens, len(tokens) - 1) is None


def answer(script, ring=None, count=30, prompt=(4,), **request):
    """A model that follows `script`, and past it repeats its last two tokens."""

    def model(text):
        return script(text[len(prompt) :]) if callable(script) else follow(text[len(prompt) :])

    def follow(said):
        if said[: len(script)] != script[: len(said)]:
            return (2, 3, 3, 4, 2, 4, 3, 2, 2)[len(said) * len(said) // 7 % 9]
        return script[len(said)] if len(said) < len(script) else said[-2]

    states = None if ring is None else StateLayout(4, ring_depth=ring)
    ranks = FakeRanks(
        Scheduler(scheduler_config(state_layout=states), sentence_end_tokens=SENTENCE_ENDS),
        model=model,
    )
    ranks.add(Request("r", list(prompt), count, **request))
    ranks.drain()
    loops = +Counter(ranks.scheduler.stats().loops)
    return ranks.texts["r"][len(prompt) :], ranks.outputs["r"][-1].finish_reason, loops


@pytest.mark.parametrize("ring", [None, 1])
def test_a_loop_is_rewound_and_its_first_token_is_banned(ring):
    tokens, _, loops = answer([3, END, 4, 1, 2], ring)
    assert (tokens[:4], len(tokens), loops) == ([3, END, 4, 2], 30, {"rewound": 1})


def test_streamed_text_is_not_taken_back():
    looped = [3, END, *[1, 2] * 3]
    assert answer(looped, streamed=True) == (looped, "length", {"streamed": 1})


def test_there_is_no_third_rollback():
    def stubborn(said):
        return END if not said else 1 if len(said) == 1 else said[-1]

    expected = [END, *[3] * 6], "length", {"rewound": 2, "too_many_rollbacks": 1}
    assert answer(stubborn) == expected


@pytest.mark.parametrize(
    ("script", "ring"),
    [
        ([3, *[1, 2] * 3], None),  # No boundary at all.
        ([3, END, *[1, 2] * 3], 0),  # No ring.
        ([3, END, 4, *[1, END] * 3], 2),  # The loop's own boundaries have filled it.
    ],
)
def test_without_a_snapshot_the_answer_ends(script, ring):
    assert answer(script, ring) == (script, "length", {"no_snapshot": 1})


def test_a_deeper_ring_reaches_past_the_loops_own_boundaries():
    assert answer([3, END, 4, *[1, END] * 3], ring=3, count=12)[2] == {"rewound": 1}


def test_thinking_has_neither_loops_nor_boundaries():
    script = [OPEN, END, *[1, 2] * 4, CLOSE, *[1, 2] * 3]
    thinking = SamplingParams(reasoning=ReasoningParams(OPEN, CLOSE))
    assert answer(script, sampling=thinking) == (script, "length", {"no_snapshot": 1})


def test_the_prompt_is_no_part_of_a_loop():
    assert answer([1, 2], prompt=[1, 2] * 4)[0] == [1, 2] * 3


def test_an_answer_that_ends_anyway_is_left_alone():
    assert answer([END, 1, 2], count=7) == ([END, *[1, 2] * 3], "length", {})


def repetitive(text):
    draw = random.Random(hash(tuple(text)))
    return text[-2] if len(text) > 1 and draw.random() < 0.55 else draw.randrange(3)


@pytest.mark.parametrize("seed", range(120))
def test_drafts_batch_mates_hits_and_preemption_change_no_rollback(seed):
    rng = random.Random(seed)
    ring, size = rng.choice([None, 1, 2, 8]), rng.choice([1, 2, 4])
    requests = [Request(str(n), [rng.randrange(3)] * rng.randint(1, 3)) for n in range(5)]

    def run(snapshots=0, **changes):
        states = ring and StateLayout(
            changes["max_batch_size"], snapshots=snapshots, ring_depth=ring
        )
        scheduler = Scheduler(
            scheduler_config(block_size=size, state_layout=states, **changes),
            sentence_end_tokens=SENTENCE_ENDS,
        )
        ranks = FakeRanks(scheduler, rng, model=repetitive)
        for request in requests:
            ranks.add(request)
            for _ in range(rng.randrange(8)):
                scheduler.idle or ranks.step()
        ranks.drain()
        assert scheduler.groups[0].block_pool.num_free == scheduler.groups[0].block_pool.size
        return ranks.texts, scheduler.stats().loops

    wanted = run(max_batch_size=1, prefix_caching=False)
    assert wanted == run(
        snapshots=rng.choice([0, 6]),
        max_batch_size=4,
        num_blocks=40 // size + rng.choice([0, 40]),
        token_budget=rng.choice([2, 16]),
        max_proposed=rng.choice([0, 3]),
    )
