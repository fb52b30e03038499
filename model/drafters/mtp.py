"""Drafting with a checkpoint's multi-token prediction head.

The head's row at position i takes the model's hidden row i and token i + 1, and guesses token
i + 2. It has its own KV cache, under the same block tables as the model's.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from model.batch import AttentionMetadata, Batch, Verdicts
from model.drafters.base import Drafter, ForwardOutput, rows_ahead
from model.footprint import Footprint, buffer_footprint, gemm_footprint
from model.kernels.interface import Kernels
from model.kernels.types import Norm, PackedWeight
from model.layers.embedding import Embedding, LMHead
from model.layers.stack import Layer, Stack


@dataclass
class MTP(Drafter):
    ops: Kernels
    embedding: Embedding
    embedding_norm: Norm
    hidden_norm: Norm
    stack: Stack
    head: LMHead

    @property
    def layers(self) -> list[Layer]:
        return self.stack.layers

    def __call__(self, forward: ForwardOutput, batch: Batch, verdicts: Verdicts) -> list[Tensor]:
        last = batch.last_known_row + verdicts.accepted
        ends = self._forward(forward.residual, forward.hidden, self._kept_rows(batch, verdicts))
        residual, hidden = (each.index_select(0, last) for each in ends)
        drafts: list[Tensor] = []
        for depth in range(batch.max_proposed):
            if depth:
                rows = rows_ahead(batch, drafts[-1][:, None], verdicts.position + depth - 1, depth)
                residual, hidden = self._forward(residual, hidden, rows)
            drafts.append(self.head.argmax(self.head(hidden)))
        return drafts

    def update_cache(self, forward: ForwardOutput, batch: Batch, verdicts: Verdicts) -> None:
        """The head has one layer, so its cache needs neither its experts nor the output head."""
        rows = self._kept_rows(batch, verdicts)
        self.stack.first_mixer(self._input(forward.residual, forward.hidden, rows), rows)

    @abstractmethod
    def _join(self, embedded: Tensor, residual: Tensor, hidden: Tensor) -> Tensor:
        """The head's own stream, from the next tokens' embeddings and the rows before them."""

    def _input(self, residual: Tensor, hidden: Tensor, metadata: AttentionMetadata) -> Tensor:
        return self._join(self.embedding(metadata.tokens.clamp(min=0)), residual, hidden)

    def _forward(
        self, residual: Tensor, hidden: Tensor, metadata: AttentionMetadata
    ) -> tuple[Tensor, Tensor]:
        residual = self._input(residual, hidden, metadata)
        return residual, self.stack(residual, metadata)

    def _kept_rows(self, batch: Batch, verdicts: Verdicts) -> AttentionMetadata:
        """Every planned row with the token after it, and the rejected ones masked."""
        rows = batch.metadata
        last = verdicts.position[rows.sequence_ids] - 1
        tokens = rows.tokens.roll(-1).where(
            rows.positions < last, verdicts.next_token[rows.sequence_ids]
        )
        return replace(
            rows, tokens=tokens, positions=rows.positions.where(rows.positions <= last, -1)
        )


@dataclass
class JoinedMTP(MTP):
    """Projects the embedding and the hidden row, end to end."""

    projection: PackedWeight

    def footprint(self) -> Footprint:
        return self.stack.footprint() + gemm_footprint(self.projection)

    def _join(self, embedded: Tensor, residual: Tensor, hidden: Tensor) -> Tensor:
        norm = self.ops.add_norm
        previous = norm(hidden.float(), None, 0.0, self.hidden_norm).clone()
        both = torch.cat([norm(embedded, None, 0.0, self.embedding_norm), previous], 1)
        return self.ops.linear(both, self.projection).clone()


@dataclass
class SummedMTP(MTP):
    """Adds the projected embedding to each of the residual streams, each projected."""

    from_embedding: PackedWeight
    from_stream: PackedWeight

    def footprint(self) -> Footprint:
        normed = buffer_footprint("add_norm", self.from_stream.in_features, self.ops.dtype)
        return self.stack.footprint() + normed + gemm_footprint(self.from_stream)

    def _join(self, embedded: Tensor, residual: Tensor, hidden: Tensor) -> Tensor:
        def projected(x: Tensor, norm: Norm, weight: PackedWeight) -> Tensor:
            return self.ops.linear(self.ops.add_norm(x.contiguous(), None, 0.0, norm), weight)

        token = projected(embedded, self.embedding_norm, self.from_embedding).clone()
        parts = residual.split(token.shape[1], 1)
        return torch.cat(
            [projected(x, self.hidden_norm, self.from_stream) + token for x in parts], 1
        )
