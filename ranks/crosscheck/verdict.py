"""What each rank concludes about a sequence in a step, and the evidence that goes with it."""

import enum
from collections.abc import Sequence

import msgspec
import numpy as np

from lockstep.model.evidence.fields import TOKEN_FACTOR
from lockstep.ranks.runner.slot_table import Rows
from lockstep.scheduler.step_plan import INVALID, StepResults, where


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
    DISPUTE = 4  # The sequence's other sampler drew or scored another token than this one.
    HOST_READING = 5  # From the same sampled tokens, the host got another verdict than the device.
    SAMPLER = 6  # It drew or scored a token in two ways, or received damaged logits.
    LOGITS = 7  # The ranks gathered something else than what its shard of the LM head gave.
    RETURN = 8  # A slot of a routed return did not hold the output that it should have.
    SUM = 9  # It sent or received a damaged sum over experts.
    HEAD = 10  # Its shard of the LM head missed a known answer, or gave a wrong result.
    # So did these.
    EXPERT = 11
    WEIGHTS = 12  # A dense layer, shared experts, or the experts' projections.
    ROUTER = 13
    NORM = 14  # The one before an MLP or experts, or the final one.
    ATTENTION = 15  # Or a recurrent layer, the norm before either, or their cache or state.
    EMBEDDING = 16  # A row of that, or of the table of positions.
    BUFFER = 17  # A kernel's output changed before its last use.
    SHARD_RECEIVED = 18  # Another rank's heads or columns came damaged.
    SHARD_SENT = 19  # Its own were as it sent them, or so were its experts' outputs.


class LayerHashes(msgspec.Struct, frozen=True):
    """What one layer held in a step, over all rows. Flight records have these fields."""

    residual: int | str
    normed: int | str
    routing: int | str
    sum: int | str


class GroupEvidence(msgspec.Struct, frozen=True):
    """With several attention groups, what only the ranks of a sequence's own group know of it."""

    fingerprint: int | str
    not_finite: int
    layers: Sequence[LayerHashes]


class RankVerdict(msgspec.Struct, frozen=True):
    """One rank's verdict on one sequence, with its evidence."""

    verdict: K2Verdict
    fingerprint: int | str
    fault: Fault = Fault.NONE
    layer: int | None = None  # Where `fault` is, if that is known.
    not_finite: int = 0  # See `RowField.NOT_FINITE`.
    layers: Sequence[LayerHashes] = ()  # The last is for the final norm.
    group: GroupEvidence | None = None


class RankResults(msgspec.Struct, frozen=True, array_like=True):
    """All that a rank has found in a step. It travels only if the summaries show a fault."""

    results: memoryview  # The bytes of the tensor that `ResultLayout` describes.
    faults: dict[int, Fault]  # Those that its host found, by entry.
    # Its transport's `sent_words` in the forward pass, modulo 2**64, if the transport counts them.
    sent_words: int | None = None
    sum_layer: int | None = None  # The first layer with a wrong sum. Known only after the exchange.
    group: int = 0  # Its attention group.


def accept_drafts(rows: Rows, sampled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each entry how many drafts are accepted, and the token after them."""
    plan, entries = rows.plan, rows.plan.entries
    accepted, first = np.zeros(plan.num_entries, np.int64), plan.first_logits[:-1]
    for depth in range(plan.max_drafts):
        drafts = rows.tokens.take(plan.first_rows[:-1] + entries.num_tokens + depth, mode="clip")
        is_next = (accepted == depth) & (entries.num_drafts > depth) & (drafts != INVALID)
        accepted += is_next & (drafts == sampled.take(first + depth, mode="clip"))
    following = sampled.take(first + accepted, mode="clip") if len(sampled) else 0
    return accepted, np.where(entries.samples, following, entries.next_prompt_token)


def host_faults(rows: Rows, results: StepResults, token_checks: np.ndarray) -> dict[int, Fault]:
    """Work out the device's verdicts again from its sampled tokens. Returns faults by entry.

    `token_checks` are the entries' `RowField.NEXT_TOKEN`.
    """
    accepted, next_token = accept_drafts(rows, results.sampled)
    differs = (accepted != results.accepted) | (next_token != results.next_token)
    differs |= rows.start + rows.plan.entries.num_tokens + accepted != results.position
    differs |= token_checks != results.next_token * TOKEN_FACTOR
    if not np.count_nonzero(differs | rows.is_stray):
        return {}
    faults = dict.fromkeys(where(rows.is_stray & ~rows.has_failed), Fault.COMMIT)
    return faults | dict.fromkeys(where(differs & ~rows.has_failed), Fault.HOST_READING)
