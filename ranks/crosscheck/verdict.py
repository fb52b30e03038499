"""What each rank concludes about a sequence in a step, and what follows when they compare."""

import enum
from collections.abc import Sequence

import msgspec

from scheduler.request import ErrorCode, Failure


class K2Verdict(msgspec.Struct, frozen=True):
    """How a step moves one sequence on. The name is from the case of two rows: token and draft."""

    accepted: int  # How many drafts were accepted.
    next_token: int
    num_drafts: int  # How many are proposed for the next step.
    position: int  # The sequence's cached length after the commit.


class Fault(enum.IntEnum):
    """What a rank found wrong by itself. The greatest that applies is reported.

    Flight records and logs show these names.
    """

    NONE = 0
    DRAFT = 1  # The drafter computed NaN or infinity. Only the drafts are lost.
    COMMIT = 2  # The plan does not go on from this rank's last verdict.
    NOT_FINITE = 3  # The model computed NaN or infinity.
    HOST_READING = 4  # From the same sampled tokens, the host got another verdict than the device.


class RankVerdict(msgspec.Struct, frozen=True):
    """One rank's verdict on one sequence, with its evidence."""

    verdict: K2Verdict
    fingerprint: str
    fault: Fault = Fault.NONE


class RankResults(msgspec.Struct, frozen=True, array_like=True):
    """What a rank sends to the others in the cross-check."""

    digest: bytes  # Of the collectives that it ran.
    results: bytes  # The tensor that `ResultLayout` describes.
    faults: dict[int, Fault]  # Those that its host found, by entry.


def accept_drafts(drafts: Sequence[int], sampled_tokens: Sequence[int]) -> tuple[int, int]:
    """Return how many drafts are accepted, and the token after them.

    `sampled_tokens` has the token from the last known row, and then one from each draft's row.
    """
    accepted = 0
    while accepted < len(drafts) and drafts[accepted] == sampled_tokens[accepted]:
        accepted += 1
    return accepted, sampled_tokens[accepted]


def mismatched_ranks(verdicts: list[RankVerdict]) -> list[int]:
    """List the ranks that disagree with rank 0, or whose host disagrees with their device."""
    drafts_dropped = any(theirs.fault is Fault.DRAFT for theirs in verdicts)

    def comparison_key(theirs: RankVerdict) -> tuple[object, ...]:
        k2 = theirs.verdict
        num_drafts = None if drafts_dropped else k2.num_drafts
        return k2.accepted, k2.next_token, num_drafts, k2.position, theirs.fingerprint

    expected = comparison_key(verdicts[0])
    return [
        rank
        for rank, theirs in enumerate(verdicts)
        if theirs.fault is Fault.HOST_READING or comparison_key(theirs) != expected
    ]


def sequence_failure(
    step: int, verdicts: list[RankVerdict], mismatched: list[int]
) -> Failure | None:
    """Return the error that ends the sequence, or None if it can go on."""
    if mismatched:
        return Failure(
            ErrorCode.VERDICT_MISMATCH,
            f"Rank {mismatched[0]} disagreed with rank 0's verdict in step {step}, so none of that "
            "step's tokens was sent. The request can be retried.",
        )
    faults = [theirs.fault for theirs in verdicts]
    if Fault.NOT_FINITE in faults:
        return Failure(ErrorCode.NOT_FINITE, f"The model computed NaN or infinity in step {step}.")
    if Fault.COMMIT in faults:
        rank = faults.index(Fault.COMMIT)
        return Failure(ErrorCode.COMMIT_FAILED, f"Rank {rank} could not commit step {step}.")
    return None
