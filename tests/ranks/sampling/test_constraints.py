"""Penalties, biases and masks, through a real engine whose LM head gives fixed logits."""

import pytest

from scheduler.reasoning import ReasoningParams, ReasoningStage
from scheduler.request import Request, SamplingParams
from tests.support.rig import Rig

END, OPEN, CLOSE = 0, 258, 259
A, B = 66, 67  # The tiny tokenizer's "a" and "b".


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
                out.fill_(-9)
                for token, logit in preferences.items():
                    out[:, token] = logit
            return out

        lm_head.ops.linear = fixed
        asked = Request("r", list(prompt), count, frozenset({END}), SamplingParams(**settings))
        return rig.run([asked])["r"].tokens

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
