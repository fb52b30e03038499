"""Drafting with a checkpoint's multi-token prediction head.

The head's row at position i takes the model's hidden row i and token i + 1, and guesses token
i + 2. It has its own KV cache, under the same block tables as the model's.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from model.batch import Batch, Rows, Verdicts
from model.drafters.base import Drafter, Forward, rows_ahead
from model.footprint import Footprint, buffer, product
from model.kernels.reference.ops import Kernels
from model.kernels.types import Matrix, Norm
from model.layers.embedding import Embedding, Head
from model.layers.stack import Layer, Stack


@dataclass
class MTP(Drafter):
    ops: Kernels
    embedding: Embedding
    embedding_norm: Norm
    hidden_norm: Norm
    stack: Stack
    head: Head

    @property
    def layers(self) -> list[Layer]:
        return self.stack.layers

    def __call__(self, forward: Forward, batch: Batch, verdicts: Verdicts) -> list[Tensor]:
        last = batch.last_known + verdicts.accepted
        ends = self._forward(forward.stream, forward.hidden, self._kept_rows(batch, verdicts))
        stream, hidden = (each.index_select(0, last) for each in ends)
        drafts: list[Tensor] = []
        for depth in range(batch.most_proposed):
            if depth:
                rows = rows_ahead(batch, drafts[-1][:, None], verdicts.position + depth - 1, depth)
                stream, hidden = self._forward(stream, hidden, rows)
            drafts.append(self.head.argmax(self.head(hidden)))
        return drafts

    def keep_up(self, forward: Forward, batch: Batch, verdicts: Verdicts) -> None:
        """The head has one layer, so its cache needs neither its experts nor the output head."""
        rows = self._kept_rows(batch, verdicts)
        self.stack.first_mixer(self._input(forward.stream, forward.hidden, rows), rows)

    @abstractmethod
    def _join(self, embedded: Tensor, stream: Tensor, hidden: Tensor) -> Tensor:
        """The head's own stream, from the next tokens' embeddings and the rows before them."""

    def _input(self, stream: Tensor, hidden: Tensor, rows: Rows) -> Tensor:
        return self._join(self.embedding(rows.tokens.clamp(min=0)), stream, hidden)

    def _forward(self, stream: Tensor, hidden: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        stream = self._input(stream, hidden, rows)
        return stream, self.stack(stream, rows)

    def _kept_rows(self, batch: Batch, verdicts: Verdicts) -> Rows:
        """Every planned row with the token after it, and the rejected ones masked."""
        rows = batch.rows
        last = verdicts.position[rows.owners] - 1
        tokens = rows.tokens.roll(-1).where(rows.positions < last, verdicts.next_token[rows.owners])
        return replace(
            rows, tokens=tokens, positions=rows.positions.where(rows.positions <= last, -1)
        )


@dataclass
class JoinedMTP(MTP):
    """Projects the embedding and the hidden row, end to end."""

    projection: Matrix

    def footprint(self) -> Footprint:
        return self.stack.footprint() + product(self.projection)

    def _join(self, embedded: Tensor, stream: Tensor, hidden: Tensor) -> Tensor:
        norm = self.ops.add_norm
        previous = norm(hidden.float(), None, 0.0, self.hidden_norm).clone()
        both = torch.cat([norm(embedded, None, 0.0, self.embedding_norm), previous], 1)
        return self.ops.linear(both, self.projection).clone()


@dataclass
class SummedMTP(MTP):
    """Adds the projected embedding to each of the residual streams, each projected."""

    from_embedding: Matrix
    from_stream: Matrix

    def footprint(self) -> Footprint:
        normed = buffer("add_norm", self.from_stream.inputs, self.ops.dtype)
        return self.stack.footprint() + normed + product(self.from_stream)

    def _join(self, embedded: Tensor, stream: Tensor, hidden: Tensor) -> Tensor:
        def projected(x: Tensor, norm: Norm, matrix: Matrix) -> Tensor:
            return self.ops.linear(self.ops.add_norm(x.contiguous(), None, 0.0, norm), matrix)

        token = projected(embedded, self.embedding_norm, self.from_embedding).clone()
        parts = stream.split(token.shape[1], 1)
        return torch.cat(
            [projected(x, self.hidden_norm, self.from_stream) + token for x in parts], 1
        )
