"""Launches the Triton kernels that collect the cross-check's evidence."""

from torch import Tensor

from lockstep.collectives.dispatch import GRID
from lockstep.model.batch import AttentionMetadata, Verdicts
from lockstep.model.kernels.gpu.grids import next_power_of_2
from lockstep.model.kernels.gpu.launcher import Launcher
from lockstep.model.kernels.gpu.triton import evidence as kernels
from lockstep.model.kernels.interface import EvidenceKernels
from lockstep.model.kernels.types import KnownRows, LayerEvidence, RouterOutput


class TritonEvidenceKernels(EvidenceKernels):
    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def fingerprint(
        self,
        evidence: LayerEvidence,
        positions: Tensor,
        residual: Tensor,
        normed: Tensor,
        router: RouterOutput | None = None,
    ) -> None:
        num_experts, top_k = (router.logits.shape[1], router.ids.shape[1]) if router else (0, 1)
        self._launch(
            kernels.fingerprint,
            (len(positions),),
            evidence.rows,
            evidence.layer,
            evidence.wrong_experts,
            positions,
            residual,
            normed,
            *(router or (None, None, None)),
            residual.shape[1],
            normed.shape[1],
            num_experts,
            top_k,
            next_power_of_2(top_k),
            len(evidence.wrong_experts),
        )

    def checksum(
        self, evidence: LayerEvidence, positions: Tensor, sums: Tensor, limit: float, sent: bool
    ) -> None:
        num_rows, hidden_size = sums.shape
        self._launch(
            kernels.checksum,
            (num_rows,),
            evidence.rows,
            evidence.layer,
            positions,
            sums,
            limit,
            GRID,
            sent,
            hidden_size,
            next_power_of_2(hidden_size),
        )

    def check_rows(self, table: KnownRows, indexes: Tensor, wrong: Tensor, places: Tensor) -> None:
        tensors = table.words, table.hashes, indexes, wrong, places
        self._launch(kernels.check_rows, (len(indexes),), *tensors, table.words.shape[1])

    def compare(
        self, table: Tensor, rows: Tensor, first: Tensor, second: Tensor, code: int
    ) -> None:
        arguments = table, rows, first, second, int(code), second[0].numel()
        self._launch(kernels.compare, (len(rows), len(first) // len(rows)), *arguments, num_warps=1)

    def sum_by_sequence(
        self, rows: Tensor, metadata: AttentionMetadata, verdicts: Verdicts
    ) -> Tensor:
        _, next_tokens, lengths = verdicts
        sums = rows.new_zeros(len(lengths), rows.shape[1])
        tensors = sums, rows, metadata.sequence_ids, metadata.positions, lengths, next_tokens
        self._launch(kernels.sum_by_sequence, (len(metadata.positions),), *tensors)
        return sums
