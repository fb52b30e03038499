import pytest

from scheduler.reasoning import Stage, Thinking
from scheduler.request import Code, Request, Sampling, refusal
from scheduler.rules import apply_stops, armed_drafts, is_armed


@pytest.mark.parametrize(
    ("settings", "generated", "stage", "armed"),
    [
        ({}, 0, Stage.ANSWERING, True),
        ({"top_p": 0.5, "top_k": 3, "min_p": 0.2, "seed": 3}, 0, Stage.BEFORE, True),
        ({"logit_bias": {4: 0.0}}, 0, Stage.ANSWERING, True),
        ({"temperature": 1e-9}, 0, Stage.ANSWERING, False),
        ({"grammar": "start: /a/"}, 0, Stage.ANSWERING, False),
        ({"logprobs": 0}, 9, Stage.ANSWERING, False),
        ({"prompt_logprobs": 0}, 0, Stage.ANSWERING, False),
        ({"prompt_logprobs": 0}, 1, Stage.ANSWERING, True),
        ({"presence_penalty": -0.1}, 0, Stage.ANSWERING, False),
        ({"frequency_penalty": 0.1}, 0, Stage.ANSWERING, False),
        ({"repetition_penalty": 1.1}, 0, Stage.ANSWERING, False),
        ({"logit_bias": {4: 1.0}}, 0, Stage.ANSWERING, False),
        ({"min_tokens": 3}, 2, Stage.ANSWERING, False),
        ({"min_tokens": 3}, 3, Stage.ANSWERING, True),
        ({}, 5, Stage.THINKING, False),
        ({}, 5, Stage.JUST_OUT, False),
    ],
)
def test_each_condition_alone_disarms(settings, generated, stage, armed):
    assert is_armed(Sampling(**settings), generated, stage) is armed


def test_a_barred_token_disarms():
    assert not is_armed(Sampling(), 5, Stage.ANSWERING, barred=True)


@pytest.mark.parametrize(("stage", "kept"), [(Stage.BEFORE, [5]), (Stage.ANSWERING, [5, 8, 6])])
def test_an_armed_sequence_takes_no_draft_that_opens_thinking(stage, kept):
    assert armed_drafts([5, 8, 6], Sampling(thinking=Thinking(8, 9)), stage) == kept


@pytest.mark.parametrize(
    ("tokens", "room", "expected"),
    [
        ([1, 2, 3], 9, ([1, 2, 3], None)),
        ([1, 0, 3], 9, ([1, 0], "stop")),
        ([1, 2, 0], 2, ([1, 2], "length")),
        ([1, 0, 3], 2, ([1, 0], "stop")),
    ],
)
def test_the_earliest_stop_wins(tokens, room, expected):
    assert apply_stops(tokens, frozenset({0}), room) == expected


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "code"),
    [
        ([], 1, Code.INVALID_PROMPT),
        ([1, 10], 1, Code.INVALID_PROMPT),
        ([-1], 1, Code.INVALID_PROMPT),
        ([1] * 8, None, Code.CONTEXT_LENGTH),
        ([1] * 6, 3, Code.CONTEXT_LENGTH),
        ([1] * 6, 2, None),
        ([9] * 7, None, None),
    ],
)
def test_refusals(prompt, max_tokens, code):
    failure = refusal(Request("r", prompt, max_tokens), vocab_size=10, max_seq_len=8)
    assert (failure and failure.code) == code
