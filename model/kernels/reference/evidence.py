"""The cross-check's evidence in plain torch. All integer arithmetic here wraps round."""

import torch
from torch import Tensor

from lockstep.collectives.dispatch import GRID
from lockstep.model.batch import AttentionMetadata, Verdicts
from lockstep.model.evidence.fields import TOKEN_FACTOR, LayerField, RowField
from lockstep.model.kernels.interface import EvidenceKernels
from lockstep.model.kernels.reference.keys import INT31, WORD
from lockstep.model.kernels.types import KnownAnswers, KnownRows, LayerEvidence, RouterOutput

COLUMN_FACTOR = 0x9E3779B1
MIX_FACTOR = 0x2545F4914F6CDD1D


class TorchEvidenceKernels(EvidenceKernels):
    def fingerprint(
        self,
        evidence: LayerEvidence,
        positions: Tensor,
        residual: Tensor,
        normed: Tensor,
        router: RouterOutput | None = None,
    ) -> None:
        rows, is_real = evidence.rows[: len(positions)], positions >= 0
        parts = {LayerField.RESIDUAL: [residual], LayerField.NORMED: [normed]}
        if router:
            parts[LayerField.ROUTING] = list(router)
            wrong = (evidence.wrong_experts[router.ids.clamp(min=0)].any(1) & is_real).long()
            rows[:, RowField.WRONG_EXPERT] += wrong
            evidence.layer[LayerField.WRONG_ANSWER] += wrong.sum()
        for field, tensors in parts.items():
            values = torch.cat([tensor.float() for tensor in tensors], 1)
            # The bits of a NaN mean nothing, so such a row is counted and not hashed.
            is_finite = values.isfinite().all(1)
            words = values.view(torch.int32).long() & WORD
            hashes = _mix(_weighted_sum(words)) * (is_finite & is_real)
            evidence.layer[field] += hashes.sum()
            rows[:, RowField.FINGERPRINT] = _mix(rows[:, RowField.FINGERPRINT] + hashes)
            rows[:, RowField.NOT_FINITE] += ~is_finite & is_real

    def checksum(
        self, evidence: LayerEvidence, positions: Tensor, sums: Tensor, limit: float, sent: bool
    ) -> None:
        rows, layer, is_real = evidence.rows[: len(positions)], evidence.layer, positions >= 0
        steps = sums / GRID
        is_exact = (sums.abs() < limit) & (steps == steps.round())
        inexact = (~is_exact.all(1) & is_real).long()
        checksums = (_weighted_sum(steps.where(is_exact, 0).long()) + inexact) * is_real
        checksums *= 2 * positions + 1  # So that errors in two rows do not cancel.
        field = RowField.SENT if sent else RowField.RECEIVED
        rows[:, field] = rows[:, field] * MIX_FACTOR + checksums
        layer[LayerField[field.name]] += checksums.sum()
        if sent:
            rows[:, RowField.INEXACT] += inexact
            layer[LayerField.INEXACT] += inexact.sum()
            layer[LayerField.SENT_WORDS] += (sent_words(sums) * is_real).sum()

    def check_rows(self, table: KnownRows, indexes: Tensor, wrong: Tensor, places: Tensor) -> None:
        at, is_real = indexes.clamp(min=0).long(), indexes >= 0
        found, known = 2 * _weighted_sum(table.words[at].long() & WORD) + 1, table.hashes[at]
        table.hashes[at] = known = known.where(known != 0, found)
        wrong.scatter_reduce_(
            0, places[: len(at)].long(), ((known != found) & is_real).long(), "amax"
        )

    def compare(
        self, table: Tensor, rows: Tensor, first: Tensor, second: Tensor, code: int
    ) -> None:
        differs = (first.view(-1, *second.shape) != second).any(0).view(len(rows), -1).any(1)
        table[:, RowField.ALARM].scatter_reduce_(0, rows.long(), differs * code, "amax")

    def sum_by_sequence(
        self, rows: Tensor, metadata: AttentionMetadata, verdicts: Verdicts
    ) -> Tensor:
        sequence_ids, lengths = metadata.sequence_ids, verdicts.position
        kept = metadata.positions < lengths.index_select(0, sequence_ids)
        sums = rows.new_zeros(len(lengths), len(RowField))
        own, alarms = rows[: len(kept)] * kept[:, None], sums[:, RowField.ALARM]
        sums.index_add_(0, sequence_ids, own)
        alarms.zero_().scatter_reduce_(0, sequence_ids.long(), own[:, RowField.ALARM], "amax")
        sums[:, RowField.NEXT_TOKEN] = verdicts.next_token.long() * TOKEN_FACTOR
        return sums


def check_known_answer(known: KnownAnswers, matrix: int, data: Tensor, bias: Tensor | None) -> None:
    """Check one matrix and its bias by a checksum of their bytes.

    This back end runs no probe row, because torch does not promise a product the same bits twice.
    """
    checksum = data.view(torch.int16).sum() + (0 if bias is None else bias.view(torch.int16).sum())
    found, answer = 2 * checksum + 1, known.answers[matrix, 0, 0]
    answer.copy_(answer.where(answer != 0, found))
    known.wrong[matrix % len(known.wrong)] |= answer != found


def sent_words(sums: Tensor) -> Tensor:
    """Return what each row adds to `TensorTransport.sent_words`."""
    words = sums.view(torch.int64)
    return (words + ((words ^ words >> 32) & WORD).square()).sum(-1)


def shard_checksums(shard: Tensor) -> Tensor:
    """Return each row's checksum. It counts the row's number, so a row of zeros has one too."""
    numbers = torch.arange(1, len(shard) + 1, device=shard.device)
    return _weighted_sum(shard.contiguous().view(torch.int16).long()) + numbers


def _weighted_sum(values: Tensor) -> Tensor:
    """Sum each row with an odd factor for each column, so that one change cannot vanish."""
    odd = 2 * torch.arange(values.shape[1], device=values.device) + 1
    return (values * (odd * COLUMN_FACTOR & INT31)).sum(1)


def _mix(values: Tensor) -> Tensor:
    """Scramble 64 bits. Without this, opposite changes to two rows would cancel in their sum."""
    values = (values ^ (values >> 32 & WORD)) * MIX_FACTOR
    return values ^ (values >> 32 & WORD)
