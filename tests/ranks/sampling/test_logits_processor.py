import numpy as np
import pytest

from ranks.sampling.logits_processor import LogitsProcessor
from scheduler.reasoning import ReasoningParams, ReasoningStage
from scheduler.request import Request, SamplingParams
from tests.support.checkpoints import VOCAB
from tests.support.rig import compiler

END, OPEN, CLOSE = 0, 258, 259
A, B = 66, 67  # The tiny tokenizer's "a" and "b".


def greedy(preferences, count, grammar=None, prompt=(9,), **settings):
    """Decode greedily from a model whose logits are always `preferences`, and -9 elsewhere."""
    request = Request("r", list(prompt), 99, frozenset({END}), SamplingParams(**settings))
    processor, tokens = LogitsProcessor(request, grammar), []
    for _ in range(count):
        logits = np.full(VOCAB, -9, np.float32)
        logits[list(preferences)] = list(preferences.values())
        tokens.append(processor.next_token(logits))
        processor.push(tokens[-1])
    return tokens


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
def test_penalties_and_bias(settings, expected):
    assert greedy({A: 3, B: 2}, 4, **settings) == expected


def test_a_repeated_negative_logit_falls_further():
    assert greedy({A: -2, B: -3}, 2, repetition_penalty=2) == [A, B]


def test_min_tokens_suppresses_the_end_token():
    assert greedy({END: 5, A: 1}, 3, min_tokens=2) == [A, A, END]


def test_reasoning_ends_no_sooner_than_its_minimum_and_no_later_than_its_maximum():
    thinking = ReasoningParams(OPEN, CLOSE, ReasoningStage.THINKING, min_tokens=2)
    assert greedy({END: 4, CLOSE: 5, A: 1}, 3, reasoning=thinking) == [A, A, CLOSE]
    thinking = ReasoningParams(OPEN, CLOSE, ReasoningStage.THINKING, max_tokens=0)
    assert greedy({END: 5, A: 1}, 3, reasoning=thinking) == [CLOSE, A, END]


@pytest.fixture
def only_b(thinker):
    return compiler(thinker).compile_now('start: "b"')


def test_a_grammar_starts_after_thinking(only_b):
    thinking = ReasoningParams(OPEN, CLOSE, max_tokens=2, only_as_first_token=True)
    assert greedy({END: 9, OPEN: 5}, 6, only_b, reasoning=thinking) == [OPEN] * 3 + [CLOSE, B, END]


def test_a_grammar_that_has_ended_outranks_min_tokens(only_b):
    assert greedy({A: 5}, 2, only_b, min_tokens=9) == [B, END]
