"""What each rank concludes about a sequence in a step, and what follows when they compare."""

import enum
from collections.abc import Sequence

import msgspec

from scheduler.request import ErrorCode, Failure


class K2Verdict(msgspec.Struct, frozen=True):
    accepted: int  # How many drafts; with one draft, whether.
    next_token: int
    num_drafts: int  # Proposed for the next step.
    position: int  # The sequence's cached length after the commit.


class Fault(enum.IntEnum):
    """A claim carries the greatest that applies."""

    NONE = 0
    DRAFT = 1
    COMMIT = 2
    NOT_FINITE = 3
    HOST_READING = 4  # The host, applying `accept_drafts` to the same picks, got another verdict.


class RankVerdict(msgspec.Struct, frozen=True):
    verdict: K2Verdict
    fingerprint: str
    fault: Fault = Fault.NONE


class RankResults(msgspec.Struct, frozen=True, array_like=True):
    digest: bytes
    results: bytes
    faults: dict[int, Fault]  # Those that the host found, by entry.


def accept_drafts(drafts: Sequence[int], picks: Sequence[int]) -> tuple[int, int]:
    """`accepted` and `next_token`, from the pick of the last token's row and of each draft's."""
    accepted = 0
    while accepted < len(drafts) and drafts[accepted] == picks[accepted]:
        accepted += 1
    return accepted, picks[accepted]


def mismatched_ranks(claims: list[RankVerdict]) -> list[int]:
    """The ranks that disagree with rank 0, which may be its own host."""
    dropped = any(claim.fault is Fault.DRAFT for claim in claims)

    def essence(claim: RankVerdict) -> tuple[object, ...]:
        verdict = claim.verdict
        proposed = None if dropped else verdict.num_drafts
        return verdict.accepted, verdict.next_token, proposed, verdict.position, claim.fingerprint

    return [
        rank
        for rank, claim in enumerate(claims)
        if claim.fault is Fault.HOST_READING or essence(claim) != essence(claims[0])
    ]


def failure(step: int, claims: list[RankVerdict], dissent: list[int]) -> Failure | None:
    if dissent:
        return Failure(
            ErrorCode.VERDICT_MISMATCH,
            f"Rank {dissent[0]} disagreed with rank 0's verdict in step {step}, so none of that "
            "step's tokens was sent. The request can be retried.",
        )
    faults = [claim.fault for claim in claims]
    if Fault.NOT_FINITE in faults:
        return Failure(ErrorCode.NOT_FINITE, f"The model computed NaN or infinity in step {step}.")
    if Fault.COMMIT in faults:
        rank = faults.index(Fault.COMMIT)
        return Failure(ErrorCode.COMMIT_FAILED, f"Rank {rank} could not commit step {step}.")
    return None
