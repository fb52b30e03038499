import numpy as np
import pytest

from lockstep.ranks.crosscheck.verdict import accept_drafts
from tests.support.operands import entry, rows_of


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
    rows = rows_of([entry(0, [5], [0], 16, next_prompt_token=6), entry(0, [5], [1], 16, drafts)], 2)
    found = accept_drafts(rows, np.array(sampled_tokens))
    assert np.transpose(found).tolist() == [[0, 6], list(expected)]
