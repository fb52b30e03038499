"""A step's results as one tensor, and the verdicts that this rank commits and claims from it."""

import hashlib
from array import array

import torch
from torch import Tensor

from model.batch import Batch, Verdicts
from ranks.verdict import Claim, Fault, K2Verdict, decide
from scheduler.plan import Entry, StepPlan


def pack_results(prints: Tensor, picks: Tensor, verdicts: Verdicts, drafts: list[Tensor]) -> Tensor:
    return torch.cat([prints, picks, torch.stack([*verdicts, *drafts], 1).flatten()])


class Ledger:
    """Where this rank's own verdicts have left each slot's sequence.

    A plan that goes on from anywhere else would read keys that this rank does not hold.
    """

    def __init__(self) -> None:
        self._slots: dict[int, tuple[str, int, int]] = {}

    def commit(self, entry: Entry, verdict: K2Verdict) -> bool:
        expected = self._slots.get(entry.slot)
        self._slots[entry.slot] = (entry.request, verdict.position, verdict.next_token)
        return entry.fresh or expected == (entry.request, entry.start, entry.tokens[0])


def read_claims(
    plan: StepPlan, batch: Batch, results: Tensor, ledger: Ledger
) -> tuple[list[Claim], list[list[int]]]:
    """This rank's claim, and its drafts for the next step, for each entry."""
    values: list[int] = results.tolist()
    row, pick = 0, len(batch.rows.tokens)
    at = pick + max(len(batch.scored), 1)
    width = len(Verdicts._fields) + batch.most_proposed
    claims, proposals = [], []
    for entry in plan.entries:
        prints, picks = values[row : row + entry.rows], values[pick : pick + entry.scored]
        accepted, next_token, position, *drafts = values[at : at + width]
        row, pick, at = row + len(prints), pick + len(picks), at + width

        fault, drafts = Fault.NONE, drafts[: entry.propose]
        if -1 in drafts:
            fault, drafts = Fault.DRAFT, []
        verdict = K2Verdict(accepted, next_token, len(drafts), position)
        if not ledger.commit(entry, verdict):
            fault = Fault.COMMIT
        if -1 in prints or -1 in picks:
            fault = Fault.NOT_FINITE
        reading = decide(entry.drafts, picks) if picks else (0, entry.following)
        if (*reading, entry.start + len(entry.tokens) + reading[0]) != (
            accepted,
            next_token,
            position,
        ):
            fault = Fault.HOST_READING
        fingerprint = hashlib.blake2b(array("q", prints), digest_size=8).hexdigest()
        claims.append(Claim(verdict, fingerprint, fault))
        proposals.append(drafts)
    return claims, proposals
