"""Penalties, biases and masks, through a real engine whose LM head gives fixed logits."""

import random

import pytest
from msgspec.structs import replace

from lockstep.ranks.sampling.token_limits import TokenLimits
from lockstep.scheduler.reasoning import ReasoningParams, ReasoningStage
from lockstep.scheduler.request import ErrorCode, Request, SamplingParams
from tests.support.rig import Rig, prompt, varied

END, OPEN, CLOSE = 0, 258, 259
A, B, C = 66, 67, 68  # The tiny tokenizer's "a", "b" and "c".


@pytest.fixture(scope="module", params=["native", "torch"])
def greedy(thinker, request):
    rig = Rig(thinker, kernels=request.param, speculative="lookup", num_drafts=2)
    lm_head = rig.executor.runner.decoder.lm_head
    linear = lm_head.ops.linear

    def decode(preferences, count, prompt=(9,), **settings):
        """Decode greedily while the logits are always `preferences`, and -9 elsewhere."""

        def fixed(x, weight, *name):
            out = linear(x, weight, *name)
            if weight is lm_head.weight:
                lm_head.ops.guards.release(out)
                out.fill_(-9)
                for token, logit in preferences.items():
                    out[:, token] = logit
            return out

        lm_head.ops.linear = fixed
        asked = Request("r", list(prompt), count, frozenset({END}), SamplingParams(**settings))
        answer = rig.run([asked])["r"]
        return answer.failure or answer.tokens

    return decode


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [A, A, A, A]),
        ({"presence_penalty": 1.5}, [A, B, A, A]),
        ({"frequency_penalty": 0.6}, [A, A, B, A]),
        ({"presence_penalty": 1.5, "prompt": [A]}, [A, B, A, A]),
        ({"repetition_penalty": 2, "prompt": [A]}, [B, A, A, A]),
        ({"logit_bias": {B: 1.5}}, [B, B, B, B]),
    ],
)
def test_penalties_and_bias(greedy, settings, expected):
    assert greedy({A: 3, B: 2}, 4, **settings) == expected


def test_a_repeated_negative_logit_falls_further(greedy):
    assert greedy({A: -2, B: -3}, 2, repetition_penalty=2) == [A, B]


def test_min_tokens_suppresses_the_end_token(greedy):
    assert greedy({END: 5, A: 1}, 3, min_tokens=2) == [A, A, END]


def test_reasoning_ends_no_sooner_than_its_minimum_and_no_later_than_its_maximum(greedy):
    thinking = ReasoningParams(OPEN, CLOSE, ReasoningStage.THINKING, min_tokens=2)
    assert greedy({END: 4, CLOSE: 5, A: 1}, 3, reasoning=thinking) == [A, A, CLOSE]
    thinking = ReasoningParams(OPEN, CLOSE, ReasoningStage.THINKING, max_tokens=0)
    assert greedy({END: 5, A: 1}, 3, reasoning=thinking) == [CLOSE, A, END]


ONLY_B = 'start: "b"'


def test_a_grammar_starts_after_thinking(greedy):
    thinking = ReasoningParams(OPEN, CLOSE, max_tokens=2, only_as_first_token=True)
    assert greedy({END: 9, OPEN: 5}, 6, grammar=ONLY_B, reasoning=thinking) == [OPEN] * 3 + [
        CLOSE,
        B,
        END,
    ]


def test_a_grammar_that_has_ended_outranks_min_tokens(greedy):
    assert greedy({A: 5}, 2, grammar=ONLY_B, min_tokens=9) == [B, END]


def test_drafts_leave_a_grammar_that_cannot_be_rolled_back_where_it_was(greedy):
    grammar = 'start: text "a"\ntext[stop="b"]: /a*/'
    assert greedy({A: 3, B: 2}, 6, grammar=grammar, frequency_penalty=0.3) == [A] * 4 + [B, A]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"bad_words": [[A]]}, [B] * 6),
        ({"bad_words": [[A, A, A]]}, [A, A, B, A, A, B]),
        ({"bad_words": [[A, A], [B, A, B]]}, [A, B, A, C, A, B]),
        ({"bad_words": [[B, A]], "prompt": [B]}, [A] * 6),
        ({"allowed_token_ids": [C, B]}, [B] * 6),
        ({"allowed_token_ids": [C, B], "bad_words": [[B, B]]}, [B, C] * 3),
        ({"allowed_token_ids": [END], "min_tokens": 3}, [END]),
        ({"bad_words": [[A]], "grammar": 'start: "a" | "c"'}, [C, END]),
    ],
)
def test_bad_words_and_allowed_tokens(greedy, settings, expected):
    assert greedy({A: 3, B: 2, C: 1}, 6, **settings) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"allowed_token_ids": [A], "grammar": ONLY_B},
        {"allowed_token_ids": [A], "bad_words": [[A] * 5]},
    ],
)
def test_a_request_that_leaves_no_token_fails(greedy, settings):
    failure = greedy({A: 3}, 9, **settings)
    assert failure.code is ErrorCode.INVALID_PROMPT
    assert "No token can follow" in failure.message


def test_a_dead_end_behind_a_drafted_stop_token_fails_nothing(greedy):
    limits = {"allowed_token_ids": [A, END], "bad_words": [[A, A], [END, A], [END, END]]}
    assert greedy({A: 3}, 9, prompt=[9, A, END, A, 9], **limits) == [A, END]


@pytest.mark.parametrize("seed", range(5))
def test_the_index_of_bad_words_bans_what_a_scan_would(seed):
    rng = random.Random(seed)
    words = [rng.choices(range(4), k=rng.randint(2, 5)) for _ in range(25)]
    limits = TokenLimits(SamplingParams(bad_words=words), 5)
    for _ in range(200):
        answer = rng.choices(range(4), k=rng.randrange(7))
        banned = {word[-1] for word in words if answer[1 - len(word) :] == word[:-1]}
        assert set((~limits.narrow(None, answer)).nonzero()[0]) == banned


def test_token_limits_give_the_same_bits_with_drafts_and_preemption(granite):
    limits = SamplingParams(1.0, allowed_token_ids=[A, B, C], bad_words=[[A, A], [B, C, B]])
    requests = [
        Request(str(n), prompt(30, n), 40, sampling=replace(limits, seed=n), priority=-n)
        for n in range(4)
    ]
    rig = varied(granite, "float32", "everything")
    bits = rig.bits(requests)
    assert bits == varied(granite, "float32", "batched").bits(requests, together=False)
    assert rig.scheduler.stats().preemptions
    assert rig.scheduler.stats().accepted_tokens
    for tokens, _ in bits.values():
        assert set(tokens) <= {A, B, C}
        assert bytes([A, A]) not in bytes(tokens)
        assert bytes([B, C, B]) not in bytes(tokens)


@pytest.mark.parametrize(
    ("preferences", "expected"),
    [
        ({C: 9, OPEN: 5}, [C, OPEN, C, CLOSE, B, END]),
        ({C: 9, B: 5}, [C, B, END]),
        ({B: 9, C: 5}, [B, END]),
    ],
)
def test_a_lead_token_may_come_before_thinking_under_a_grammar(greedy, preferences, expected):
    thinking = ReasoningParams(OPEN, CLOSE, max_tokens=1, only_as_first_token=True, lead_token=C)
    assert greedy(preferences, 9, grammar=ONLY_B, reasoning=thinking) == expected
