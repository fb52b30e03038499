"""The cross-check's evidence on a CPU. csrc/evidence.h has the arithmetic."""

from collections.abc import Callable

from torch import Tensor

from lockstep.collectives.dispatch import GRID
from lockstep.model.batch import AttentionMetadata, Verdicts
from lockstep.model.kernels.cpu.memory import address
from lockstep.model.kernels.interface import EvidenceKernels
from lockstep.model.kernels.types import KnownRows, LayerEvidence, RouterOutput


class CpuEvidenceKernels(EvidenceKernels):
    def __init__(self, kernels: dict[str, Callable[..., None]]) -> None:
        self._kernels = kernels

    def fingerprint(
        self,
        evidence: LayerEvidence,
        positions: Tensor,
        residual: Tensor,
        normed: Tensor,
        router: RouterOutput | None = None,
    ) -> None:
        self._kernels["fingerprint"](
            evidence.rows.data_ptr(),
            evidence.layer.data_ptr(),
            evidence.wrong_experts.data_ptr(),
            positions.data_ptr(),
            residual.data_ptr(),
            normed.data_ptr(),
            *map(address, router or (None, None, None)),
            *residual.shape,
            normed.shape[1],
            *((router.logits.shape[1], router.ids.shape[1]) if router else (0, 0)),
            len(evidence.wrong_experts),
        )

    def checksum(
        self, evidence: LayerEvidence, positions: Tensor, sums: Tensor, limit: float, sent: bool
    ) -> None:
        self._kernels["checksum"](
            evidence.rows.data_ptr(),
            evidence.layer.data_ptr(),
            positions.data_ptr(),
            sums.data_ptr(),
            *sums.shape,
            GRID,
            limit,
            sent,
        )

    def check_rows(self, table: KnownRows, indexes: Tensor, wrong: Tensor, places: Tensor) -> None:
        tensors = table.words, table.hashes, indexes, wrong, places
        self._kernels["check_rows"](*map(address, tensors), len(indexes), table.words.shape[1])

    def compare(
        self, table: Tensor, rows: Tensor, first: Tensor, second: Tensor, code: int
    ) -> None:
        count, tensors = rows.shape[0], (table, rows, first, second)
        sizes = first.shape[0] // count, second.nbytes // count
        self._kernels["compare"](*map(address, tensors), count, *sizes, code)

    def sum_by_sequence(
        self, rows: Tensor, metadata: AttentionMetadata, verdicts: Verdicts
    ) -> Tensor:
        _, next_tokens, lengths = verdicts
        sums = rows.new_zeros(lengths.shape[0], rows.shape[1])
        tensors = sums, rows, metadata.sequence_ids, metadata.positions, lengths, next_tokens
        self._kernels["sum_by_sequence"](*map(address, tensors), metadata.positions.shape[0])
        return sums
