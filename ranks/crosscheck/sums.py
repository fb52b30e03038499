"""Checks the sum over experts: the checksums of the ranks' parts must add up to the total's."""

from collections.abc import Sequence

from msgspec.structs import replace

from model.evidence.fields import LayerField, RowField
from ranks.crosscheck.results import RankReport
from ranks.crosscheck.verdict import Fault

MODULUS = 2**64


def add_sum_faults(reports: list[RankReport], num_entries: int) -> None:
    """Add `Fault.SUM` to the results of the ranks that sent or received a damaged sum."""
    by_layer = zip(*(report.layers for report in reports), strict=True)
    wrong_layers = [
        number
        for number, layer in enumerate(by_layer)
        if _is_exact(layer, LayerField) and _wrong_receivers(layer, LayerField)
    ]
    senders = [rank for rank, report in enumerate(reports) if _was_damaged_in_sending(report)]
    for index in range(num_entries):
        evidence = [report.sequences[index] for report in reports]
        # Ranks that accepted different drafts have added up different rows.
        lengths = {report.verdict(index).verdict.position for report in reports}
        if len(lengths) == 1 and _is_exact(evidence, RowField):
            receivers = _wrong_receivers(evidence, RowField)
        elif wrong_layers:  # A damaged sum can cause either of those, which must not hide it.
            layer = [report.layers[wrong_layers[0]] for report in reports]
            receivers = _wrong_receivers(layer, LayerField)
        else:
            continue
        # What is damaged on its way into the sum reaches all ranks alike.
        for rank in senders if senders and len(receivers) == len(reports) else receivers:
            results = reports[rank].results
            faults = results.faults | {index: Fault.SUM}
            sum_layer = wrong_layers[0] if wrong_layers else None
            reports[rank].results = replace(results, faults=faults, sum_layer=sum_layer)


Fields = type[RowField] | type[LayerField]


def _is_exact(by_rank: Sequence[Sequence[int]], fields: Fields) -> bool:
    return not any(values[fields.INEXACT] for values in by_rank)


def _wrong_receivers(by_rank: Sequence[Sequence[int]], fields: Fields) -> list[int]:
    sent = sum(values[fields.SENT] for values in by_rank)
    return [rank for rank, own in enumerate(by_rank) if (own[fields.RECEIVED] - sent) % MODULUS]


def _was_damaged_in_sending(report: RankReport) -> bool:
    computed = sum(layer[LayerField.SENT_WORDS] for layer in report.layers)
    return report.results.sent_words not in (None, computed % MODULUS)
