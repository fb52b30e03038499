"""Drafting with a checkpoint's multi-token prediction (MTP) module.

The module's row at position i takes the model's hidden state i and token i + 1, and predicts token
i + 2. It has its own KV cache, under the same block tables as the model's.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata, Batch, Verdicts
from lockstep.model.drafters.base import Drafter, ForwardOutput, lookahead_metadata
from lockstep.model.footprint import Footprint, buffer_footprint, gemm_footprint
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import Norm, PackedWeight
from lockstep.model.layers.embedding import Embedding, LMHead
from lockstep.model.layers.stack import Layer, Stack


@dataclass
class MTP(Drafter):
    """An MTP module of one layer. For each deeper draft it is run again on its own output."""

    ops: Kernels
    embedding: Embedding
    embedding_norm: Norm
    hidden_norm: Norm
    stack: Stack
    lm_head: LMHead

    @property
    def layers(self) -> list[Layer]:
        return self.stack.layers

    def __call__(self, forward: ForwardOutput, batch: Batch, verdicts: Verdicts) -> list[Tensor]:
        last_rows = batch.last_known_row + verdicts.accepted
        outputs = self._forward(forward.residual, forward.hidden, _shifted_rows(batch, verdicts))
        residual, hidden = (output.index_select(0, last_rows) for output in outputs)
        drafts: list[Tensor] = []
        for depth in range(batch.max_proposed):
            if depth:
                positions = verdicts.position + depth - 1
                metadata = lookahead_metadata(batch, drafts[-1][:, None], positions, depth)
                residual, hidden = self._forward(residual, hidden, metadata)
            drafts.append(self.lm_head.best_tokens(hidden))
        return drafts

    def update_cache(self, forward: ForwardOutput, batch: Batch, verdicts: Verdicts) -> None:
        """Run only the attention. With one layer, the cache needs neither experts nor LM head."""
        metadata = _shifted_rows(batch, verdicts)
        self.stack.run_first_mixer(
            self._input(forward.residual, forward.hidden, metadata), metadata
        )

    @abstractmethod
    def _combine(self, embedded: Tensor, residual: Tensor, hidden: Tensor) -> Tensor:
        """Make the module's residual from the next tokens' embeddings and the rows before them."""

    def _input(self, residual: Tensor, hidden: Tensor, metadata: AttentionMetadata) -> Tensor:
        return self._combine(self.embedding(metadata.tokens.clamp(min=0)), residual, hidden)

    def _forward(
        self, residual: Tensor, hidden: Tensor, metadata: AttentionMetadata
    ) -> tuple[Tensor, Tensor]:
        residual = self._input(residual, hidden, metadata)
        return residual, self.stack(residual, metadata)


def _shifted_rows(batch: Batch, verdicts: Verdicts) -> AttentionMetadata:
    """Give each of the step's rows the token that follows it, and mask the rejected rows."""
    metadata = batch.metadata
    positions, sequence_ids = metadata.positions, metadata.sequence_ids
    last = verdicts.position[sequence_ids] - 1
    tokens = metadata.tokens.roll(-1).where(positions < last, verdicts.next_token[sequence_ids])
    return replace(metadata, tokens=tokens, positions=positions.where(positions <= last, -1))


@dataclass
class ConcatMTP(MTP):
    """Concatenates the embedding and the hidden state, and projects them to one row."""

    projection: PackedWeight

    def footprint(self) -> Footprint:
        return self.stack.footprint() + gemm_footprint(self.projection)

    def _combine(self, embedded: Tensor, residual: Tensor, hidden: Tensor) -> Tensor:
        # Results are cloned because the next operation of the same kind reuses their buffer.
        norm = self.ops.add_norm
        previous = norm(hidden.float(), None, 0.0, self.hidden_norm).clone()
        both = torch.cat([norm(embedded, None, 0.0, self.embedding_norm), previous], 1)
        return self.ops.linear(both, self.projection).clone()


@dataclass
class SumMTP(MTP):
    """Projects each residual stream, and adds the projected embedding to each."""

    embedding_projection: PackedWeight
    residual_projection: PackedWeight

    def footprint(self) -> Footprint:
        normed = buffer_footprint("add_norm", self.residual_projection.in_features, self.ops.dtype)
        return self.stack.footprint() + normed + gemm_footprint(self.residual_projection)

    def _combine(self, embedded: Tensor, residual: Tensor, hidden: Tensor) -> Tensor:
        def project(x: Tensor, norm: Norm, weight: PackedWeight) -> Tensor:
            return self.ops.linear(self.ops.add_norm(x.contiguous(), None, 0.0, norm), weight)

        token = project(embedded, self.embedding_norm, self.embedding_projection).clone()
        streams = residual.split(token.shape[1], 1)
        return torch.cat(
            [project(x, self.hidden_norm, self.residual_projection) + token for x in streams], 1
        )
