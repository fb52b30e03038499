import pytest
from msgspec.structs import replace

from ranks.crosscheck.verdict import (
    Fault,
    K2Verdict,
    RankVerdict,
    accept_drafts,
    mismatched_ranks,
    sequence_failure,
)
from scheduler.request import ErrorCode

VERDICT = K2Verdict(accepted=1, next_token=9, num_drafts=1, position=20)
GOOD = RankVerdict(VERDICT, "aa")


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


def but(fault=Fault.NONE, **changes):
    return RankVerdict(replace(VERDICT, **changes), "aa", fault)


@pytest.mark.parametrize(
    ("verdicts", "mismatched", "code"),
    [
        ([GOOD, GOOD, GOOD], [], None),
        ([GOOD, GOOD, but(next_token=8)], [2], ErrorCode.VERDICT_MISMATCH),
        ([GOOD, but(accepted=0)], [1], ErrorCode.VERDICT_MISMATCH),
        ([GOOD, but(position=19)], [1], ErrorCode.VERDICT_MISMATCH),
        ([GOOD, but(num_drafts=0)], [1], ErrorCode.VERDICT_MISMATCH),
        ([RankVerdict(VERDICT, "ab"), GOOD, GOOD], [1, 2], ErrorCode.VERDICT_MISMATCH),
        ([but(Fault.HOST_READING)], [0], ErrorCode.VERDICT_MISMATCH),
        ([GOOD, but(Fault.DRAFT, num_drafts=0)], [], None),
        ([GOOD, but(Fault.DRAFT, num_drafts=0, next_token=8)], [1], ErrorCode.VERDICT_MISMATCH),
        ([GOOD, but(Fault.COMMIT)], [], ErrorCode.COMMIT_FAILED),
        ([but(Fault.NOT_FINITE)] * 2, [], ErrorCode.NOT_FINITE),
    ],
)
def test_what_follows_from_the_ranks_verdicts(verdicts, mismatched, code):
    assert mismatched_ranks(verdicts) == mismatched
    failed = sequence_failure(3, verdicts, mismatched)
    assert (failed and failed.code) == code
