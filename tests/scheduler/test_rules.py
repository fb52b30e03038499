import pytest

from lockstep.scheduler.reasoning import ReasoningParams, ReasoningStage, initial_reasoning_state
from lockstep.scheduler.request import ErrorCode, Request, SamplingParams, validate_request
from lockstep.scheduler.rules import apply_stops, armed_drafts, is_armed


@pytest.mark.parametrize(
    ("settings", "generated", "stage", "armed"),
    [
        ({}, 0, ReasoningStage.ANSWERING, True),
        ({"top_p": 0.5, "top_k": 3, "min_p": 0.2, "seed": 3}, 0, ReasoningStage.BEFORE, True),
        ({"logit_bias": {4: 0.0}}, 0, ReasoningStage.ANSWERING, True),
        ({"temperature": 1e-9}, 0, ReasoningStage.ANSWERING, False),
        ({"grammar": "start: /a/"}, 0, ReasoningStage.ANSWERING, False),
        ({"bad_words": [[4, 5]]}, 0, ReasoningStage.ANSWERING, False),
        ({"allowed_token_ids": [4]}, 0, ReasoningStage.ANSWERING, False),
        ({"logprobs": 0}, 9, ReasoningStage.ANSWERING, False),
        ({"prompt_logprobs": 0}, 0, ReasoningStage.ANSWERING, False),
        ({"prompt_logprobs": 0}, 1, ReasoningStage.ANSWERING, True),
        ({"presence_penalty": -0.1}, 0, ReasoningStage.ANSWERING, False),
        ({"frequency_penalty": 0.1}, 0, ReasoningStage.ANSWERING, False),
        ({"repetition_penalty": 1.1}, 0, ReasoningStage.ANSWERING, False),
        ({"logit_bias": {4: 1.0}}, 0, ReasoningStage.ANSWERING, False),
        ({"min_tokens": 3}, 2, ReasoningStage.ANSWERING, False),
        ({"min_tokens": 3}, 3, ReasoningStage.ANSWERING, True),
        ({}, 5, ReasoningStage.THINKING, False),
        ({}, 5, ReasoningStage.JUST_OUT, False),
    ],
)
def test_each_condition_alone_disarms(settings, generated, stage, armed):
    assert is_armed(SamplingParams(**settings), generated, stage) is armed


def test_a_banned_token_disarms():
    assert not is_armed(SamplingParams(), 5, ReasoningStage.ANSWERING, has_bans=True)


@pytest.mark.parametrize(
    ("stage", "kept"), [(ReasoningStage.BEFORE, [5]), (ReasoningStage.ANSWERING, [5, 8, 6])]
)
def test_an_armed_sequence_takes_no_draft_that_opens_thinking(stage, kept):
    assert armed_drafts([5, 8, 6], SamplingParams(reasoning=ReasoningParams(8, 9)), stage) == kept


@pytest.mark.parametrize(
    ("tokens", "tokens_left", "expected"),
    [
        ([1, 2, 3], 9, ([1, 2, 3], None)),
        ([1, 0, 3], 9, ([1, 0], "stop")),
        ([1, 2, 0], 2, ([1, 2], "length")),
        ([1, 0, 3], 2, ([1, 0], "stop")),
    ],
)
def test_the_earliest_stop_wins(tokens, tokens_left, expected):
    assert apply_stops(tokens, frozenset({0}), tokens_left) == expected


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "code"),
    [
        ([], 1, ErrorCode.INVALID_PROMPT),
        ([1, 10], 1, ErrorCode.INVALID_PROMPT),
        ([-1], 1, ErrorCode.INVALID_PROMPT),
        ([1] * 8, None, ErrorCode.CONTEXT_LENGTH),
        ([1] * 6, 3, ErrorCode.CONTEXT_LENGTH),
        ([1] * 6, 2, None),
        ([9] * 7, None, None),
    ],
)
def test_refusals(prompt, max_tokens, code):
    failure = validate_request(Request("r", prompt, max_tokens), vocab_size=10, max_seq_len=8)
    assert (failure and failure.code) == code


def test_an_overlong_prompt_is_refused_in_the_words_that_litellm_matches():
    message = validate_request(Request("r", [1] * 9), vocab_size=10, max_seq_len=8).message
    assert "maximum context length is 8 tokens" in message
    assert "9 tokens" in message


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"allowed_token_ids": [0, 10]}, "allowed_token_ids"),
        ({"allowed_token_ids": []}, "is empty"),
        ({"bad_words": [[1], [2, -1, 3]]}, "Token id -1"),
        ({"bad_words": [[1], []]}, "no tokens"),
        ({"bad_words": [[1] * 17] * 2048}, "34816 tokens"),
        ({"logit_bias": {10: 1.0}}, "logit_bias"),
    ],
)
def test_bad_token_lists_are_refused(settings, complaint):
    failure = validate_request(Request("r", [1], sampling=SamplingParams(**settings)), 10, 8)
    assert failure.code is ErrorCode.INVALID_PROMPT
    assert complaint in failure.message


@pytest.mark.parametrize(
    ("tokens", "stage", "length"),
    [
        ([7], ReasoningStage.BEFORE, 0),
        ([7, 7], ReasoningStage.ANSWERING, 0),
        ([7, 1], ReasoningStage.ANSWERING, 0),
        ([1, 7], ReasoningStage.ANSWERING, 0),
        ([7, 8], ReasoningStage.THINKING, 0),
        ([7, 8, 7, 9], ReasoningStage.JUST_OUT, 1),
    ],
)
def test_the_lead_token_comes_once_and_first_and_is_no_reasoning(tokens, stage, length):
    reasoning = ReasoningParams(8, 9, only_as_first_token=True, lead_token=7)
    state = initial_reasoning_state(reasoning)
    for token in tokens:
        state = reasoning.advance(state, token)
    assert (state.stage, state.length) == (stage, length)
