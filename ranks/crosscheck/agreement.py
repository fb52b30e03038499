"""Compares the ranks' results for all sequences at once, which is all that a sound step needs."""

import numpy as np

from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.model.evidence.fields import LayerField, RowField
from lockstep.ranks.crosscheck.results import INVALID, ResultLayout
from lockstep.ranks.crosscheck.verdict import RankResults


def all_is_well(layout: ResultLayout, everyone: list[RankResults], groups: AttentionGroups) -> bool:
    """False only means that the sequences need a closer look."""
    if any(theirs.faults for theirs in everyone):
        return False
    by_rank = [np.frombuffer(theirs.results, np.int64) for theirs in everyone]
    first = by_rank[0]
    # Bits are set in `differing` wherever some rank has another value than rank 0.
    total, differing = first.copy(), np.zeros_like(first)
    for values in by_rank[1:]:
        total += values
        differing |= values ^ first

    sent = total[layout.evidence].reshape(-1, len(RowField))[:, RowField.SENT]
    evidence, differences = (
        each[layout.evidence].reshape(-1, len(RowField)) for each in (first, differing)
    )
    expected = np.zeros_like(evidence[:, : RowField.SENT])
    expected[:, RowField.FINGERPRINT] = evidence[:, RowField.FINGERPRINT]
    if groups.num_groups == 1:
        expected[:, RowField.RECEIVED] = sent
    elif not _groups_are_well(layout, by_rank, sent, groups):
        return False
    return not (
        np.count_nonzero(evidence[:, : RowField.SENT] != expected)
        or np.count_nonzero(differences[:, : RowField.SENT])
        or first[layout.wrong_head] | differing[layout.wrong_head]
        or np.count_nonzero(differing[layout.tokens])
        or np.count_nonzero(first[layout.tokens] == INVALID)
    )


def _groups_are_well(
    layout: ResultLayout, by_rank: list[np.ndarray], sent: np.ndarray, groups: AttentionGroups
) -> bool:
    """Check each attention group's own evidence. `sent` is what each sequence should receive."""
    layers = np.stack([values[layout.group_layers] for values in by_rank])
    evidence = np.stack([values[layout.group_evidence] for values in by_rank])
    evidence = evidence.reshape(*groups, -1, len(RowField))
    expected = np.zeros_like(evidence[:, :1])
    expected[..., RowField.FINGERPRINT] = evidence[:, :1, :, RowField.FINGERPRINT]
    for group in range(groups.num_groups):
        own = layout.plan.entries_of(group)
        expected[group, 0, : len(own), RowField.RECEIVED] = sent[own.start : own.stop]
    return not (
        np.count_nonzero(evidence != expected)
        or np.count_nonzero(layers[:, LayerField.WRONG_ANSWER :: len(LayerField)])
    )
