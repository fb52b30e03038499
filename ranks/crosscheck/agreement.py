"""The few words that each rank sends in the exchange, which are all that a sound step needs."""

from functools import cache

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest as digest

from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.collectives.group import Group
from lockstep.model.evidence.fields import LayerField, RowField
from lockstep.ranks.crosscheck.results import ResultLayout
from lockstep.ranks.crosscheck.sums import MODULUS
from lockstep.scheduler.step_plan import INVALID, StepResults

# `K2Verdict`, as rank 0 publishes it for each entry.
K2_COLUMNS = np.dtype(
    [("accepted", "u1"), ("next_token", "<i4"), ("num_drafts", "u1"), ("position", "<i4")]
)
ALARMS = np.array([RowField.NOT_FINITE, RowField.WRONG_EXPERT, RowField.ALARM])
OF_GROUP = np.array([RowField.FINGERPRINT, RowField.RECEIVED])


class Summary(msgspec.Struct, frozen=True, array_like=True):
    collectives: bytes  # A digest of those that it ran.
    alarm: bool  # Whether it has found anything wrong by itself.
    verdicts: int  # A digest of its own `K2_COLUMNS`.
    shared: int  # One of the rest that all ranks compute alike: samples, drafts and fingerprints.
    of_group: int  # One of what only its attention group does.
    # The checksums of the sums over experts, weighted by entry and added up.
    sent: int
    received: int
    k2_columns: bytes  # Only from rank 0.


def summarize(
    layout: ResultLayout, values: np.ndarray, mine: StepResults, group: Group, alarm: bool
) -> Summary:
    """`alarm` says whether the host has found a fault."""
    plan, has_groups = layout.plan, bool(layout.shape.group_sequences)
    count, own = plan.num_entries, plan.entries_of(group.own_group)
    evidence = values[layout.evidence].reshape(-1, len(RowField))[:count]
    in_group = values[layout.group_evidence].reshape(-1, len(RowField))[: len(own)]
    found = values[layout.wrong_head] or np.count_nonzero(evidence.take(ALARMS, 1))
    found = found or np.count_nonzero(values[layout.sampled.start :] == INVALID)
    by_layer = values[layout.group_layers].reshape(-1, len(LayerField))
    found = found or np.count_nonzero(by_layer[:, LayerField.WRONG_MIXER :])
    found = found or (has_groups and in_group[:, ALARMS].any())
    verdicts = np.empty(count, K2_COLUMNS)
    verdicts["accepted"], verdicts["next_token"] = mine.accepted, mine.next_token
    verdicts["num_drafts"], verdicts["position"] = plan.entries.num_to_propose, mine.position
    shared = evidence[:, RowField.FINGERPRINT], values[layout.sampled.start :]
    weights, columns = _weights(count.bit_length()), verdicts.tobytes()
    return Summary(
        group.digest(),
        bool(alarm or found),
        digest(columns),
        digest(np.concatenate(shared).data),
        digest(in_group.take(OF_GROUP, 1).tobytes()),
        int(evidence[:, RowField.SENT] @ weights[:count]),
        int(in_group[:, RowField.RECEIVED] @ weights[own.start : own.stop]),
        b"" if group.rank else columns,
    )


def all_is_well(everyone: list[Summary], groups: AttentionGroups) -> bool:
    """False only means that the sequences need a closer look. Every rank decides the same."""
    expected = digest(everyone[0].k2_columns), everyone[0].shared, False
    if any((theirs.verdicts, theirs.shared, theirs.alarm) != expected for theirs in everyone):
        return False
    firsts = everyone[:: groups.size]
    if any(e.of_group != firsts[rank // groups.size].of_group for rank, e in enumerate(everyone)):
        return False
    return not (sum(e.sent for e in everyone) - sum(e.received for e in firsts)) % MODULUS


@cache
def _weights(bits: int) -> np.ndarray:
    """They are odd, so that an error in any one entry changes the weighted sum."""
    numbers = (digest(index.to_bytes(4)) | 1 for index in range(1 << bits))
    return np.fromiter(numbers, np.uint64).view(np.int64)
