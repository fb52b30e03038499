"""Drafting with a checkpoint's multi-token prediction head.

The head's row at position i takes the model's hidden row i and token i + 1, and guesses token
i + 2. It has its own KV cache, under the same block tables as the model's.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from model.batch import Batch, Rows, Run, Verdicts
from model.footprint import Footprint, product
from model.kernels.reference import Kernels
from model.kernels.types import Matrix, Norm
from model.layers import Embedding, Head, Stack


@dataclass
class MTP:
    ops: Kernels
    embedding: Embedding
    embedding_norm: Norm
    hidden_norm: Norm
    projection: Matrix
    stack: Stack
    head: Head

    def __call__(self, hidden: Tensor, batch: Batch, verdicts: Verdicts) -> list[Tensor]:
        """One [sequences] tensor of drafts for each depth; -1 where a draft failed.

        The verdicts change values only. Shapes and collectives follow from the plan, so ranks
        that disagree still get through this together.
        """
        hidden = self._forward(hidden, self._kept_rows(batch, verdicts))
        hidden = hidden.index_select(0, batch.last_known + verdicts.accepted)
        drafts: list[Tensor] = []
        for depth in range(batch.most_proposed):
            if depth:
                rows = self._next_rows(batch, drafts[-1], verdicts.position + depth - 1, depth)
                hidden = self._forward(hidden, rows)
            drafts.append(self.head.argmax(self.head(hidden)))
        return drafts

    def footprint(self) -> Footprint:
        return self.stack.footprint() + product(self.projection)

    def _forward(self, hidden: Tensor, rows: Rows) -> Tensor:
        norm = self.ops.add_norm
        previous = norm(hidden.float(), None, 0.0, self.hidden_norm).clone()
        embedded = norm(self.embedding(rows.tokens.clamp(min=0)), None, 0.0, self.embedding_norm)
        stream = self.ops.linear(torch.cat([embedded, previous], 1), self.projection).clone()
        return self.stack(stream, rows)

    def _kept_rows(self, batch: Batch, verdicts: Verdicts) -> Rows:
        """Every planned row with the token after it, and the rejected ones masked."""
        rows = batch.rows
        last = verdicts.position[batch.owners] - 1
        tokens = rows.tokens.roll(-1).where(
            rows.positions < last, verdicts.next_token[batch.owners]
        )
        return replace(
            rows, tokens=tokens, positions=rows.positions.where(rows.positions <= last, -1)
        )

    def _next_rows(self, batch: Batch, tokens: Tensor, positions: Tensor, depth: int) -> Rows:
        """One row for each sequence, masked if it wants no more drafts or has no room."""
        rows, size = batch.rows, batch.block_size
        positions = positions.where((depth < batch.propose) & (positions < batch.capacity), -1)
        tables, safe = rows.tables[batch.last_known], positions.clamp(min=0)
        each = torch.arange(len(tokens), dtype=torch.int32, device=tokens.device)
        return Rows(
            tokens=tokens,
            positions=positions,
            slots=rows.blocks[tables + safe // size] * size + safe % size,
            tables=tables,
            spans=torch.stack([each, torch.ones_like(each)], 1),
            blocks=rows.blocks,
            runs=[Run(range(index, index + 1), run.table) for index, run in enumerate(rows.runs)],
        )
