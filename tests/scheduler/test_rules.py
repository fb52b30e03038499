import pytest

from scheduler.request import Code, Request, Sampling, refusal
from scheduler.rules import apply_stops, is_armed


@pytest.mark.parametrize(
    ("sampling", "armed"),
    [
        (Sampling(), True),
        (Sampling(temperature=0, top_p=0.5, seed=3), True),
        (Sampling(temperature=1e-9), False),
        (Sampling(temperature=1), False),
    ],
)
def test_only_a_greedy_sequence_is_armed(sampling, armed):
    assert is_armed(sampling) is armed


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
