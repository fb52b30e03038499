"""Checks the sum over experts: the checksums of the ranks' parts must add up to the total's."""

from collections.abc import Sequence

from msgspec.structs import replace

from lockstep.model.evidence.fields import LayerField, RowField
from lockstep.ranks.crosscheck.results import RankReport
from lockstep.ranks.crosscheck.verdict import Fault

MODULUS = 2**64


def add_sum_faults(reports: list[RankReport], num_entries: int) -> None:
    """Add `Fault.SUM` to the results of the ranks that sent or received a damaged sum."""
    if _saw_different_rows(reports):
        return
    wrong_layers = {
        number: receivers
        for number in range(len(reports[0].layers))
        if (receivers := _wrong_in_layer(reports, number))
    }
    sum_layer = min(wrong_layers, default=None)
    for index in range(num_entries):
        # The ranks of the sequence's attention group are those that receive its sums.
        members = [rank for rank, report in enumerate(reports) if index in report.group_sequences]
        evidence = [report.sequences[index] for report in reports]
        # Ranks that accepted different drafts have added up different rows.
        lengths = {report.verdict(index).verdict.position for report in reports}
        if len(lengths) == 1 and not any(own[RowField.INEXACT] for own in evidence):
            sent = sum(own[RowField.SENT] for own in evidence)
            received = {r: reports[r].group_sequences[index][RowField.RECEIVED] for r in members}
            receivers = [rank for rank in members if (received[rank] - sent) % MODULUS]
        elif sum_layer is not None:  # A damaged sum can cause either, which must not hide it.
            receivers = [rank for rank in members if rank in wrong_layers[sum_layer]]
        else:
            continue
        for rank in _suspects(reports, members) if receivers == members else receivers:
            results = reports[rank].results
            faults = results.faults | {index: Fault.SUM}
            reports[rank].results = replace(results, faults=faults, sum_layer=sum_layer)


def _suspects(reports: list[RankReport], members: list[int]) -> Sequence[int]:
    """Return who may be at fault when every rank that receives a sum has a wrong one.

    What is damaged on its way into the sum reaches them all alike. All ranks means that it is not
    known whose part that was.
    """
    if senders := [rank for rank, report in enumerate(reports) if _was_damaged_in_sending(report)]:
        return senders
    if len(members) == 1 and reports[0].results.sent_words is not None:
        return members
    return range(len(reports))


def _saw_different_rows(reports: list[RankReport]) -> bool:
    """Whether a dispatch was damaged in its positions, which say what rows a checksum covers."""
    positions = {tuple(layer[LayerField.RESIDUAL] for layer in each.layers) for each in reports}
    return reports[-1].results.group > 0 and len(positions) > 1


def _wrong_in_layer(reports: list[RankReport], number: int) -> list[int]:
    """Return the ranks that may have received a wrong sum in that layer.

    A layer's checksums cover all its rows. So what one rank of each group received must add up to
    what was sent, and a rank shares its doubt with those that have its place in the other groups.
    """
    if any(report.layers[number][LayerField.INEXACT] for report in reports):
        return []
    sent = sum(report.layers[number][LayerField.SENT] for report in reports)
    received = [report.group_layers[number][LayerField.RECEIVED] for report in reports]
    size = sum(report.results.group == 0 for report in reports)
    is_wrong = [(sum(received[place::size]) - sent) % MODULUS for place in range(size)]
    return [rank for rank in range(len(reports)) if is_wrong[rank % size]]


def _was_damaged_in_sending(report: RankReport) -> bool:
    computed = sum(layer[LayerField.SENT_WORDS] for layer in report.layers)
    return report.results.sent_words not in (None, computed % MODULUS)
