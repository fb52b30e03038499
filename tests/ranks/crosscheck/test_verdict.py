import pytest

from lockstep.ranks.crosscheck.verdict import accept_drafts


@pytest.mark.parametrize(
    ("drafts", "sampled_tokens", "expected"),
    [
        ([7], [7, 9], (True, 9)),
        ([9], [7, 9], (False, 7)),
        ([], [7], (0, 7)),
        ([7, 9, 2], [7, 9, 3, 4], (2, 3)),
        ([1, 9], [7, 9, 3], (0, 7)),
    ],
)
def test_drafts_are_accepted_up_to_the_first_wrong_one(drafts, sampled_tokens, expected):
    assert accept_drafts(drafts, sampled_tokens) == expected
