"""The token embedding and the LM head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from collectives.expert_placement import share
from collectives.group import Group
from model.kernels.reference.ops import Kernels
from model.kernels.types import Matrix


@dataclass(slots=True)
class Embedding:
    table: Tensor
    scale: float = 1.0
    streams: int = 1

    def __call__(self, tokens: Tensor) -> Tensor:
        rows = self.table.index_select(0, tokens).float().mul_(self.scale)
        return rows.repeat(1, self.streams) if self.streams > 1 else rows


@dataclass(slots=True)
class Head:
    """The output head. Each rank scores its own share of the vocabulary."""

    ops: Kernels
    group: Group
    matrix: Matrix
    vocab_size: int
    scale: float = 1.0  # Positive, so an argmax can do without it.

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.ops.linear(hidden, self.matrix)

    def argmax(self, scores: Tensor) -> Tensor:
        keys = self.ops.best(scores, self._share(self.group.rank).start)
        return self.ops.token_of(self.group.gather(keys))

    def logits(self, scores: Tensor) -> Tensor:
        """Whole rows of logits, from each rank's scores."""
        if self.group.world == 1:
            return scores * self.scale
        widest = -(-self.vocab_size // self.group.world)
        parts = self.group.gather(torch.nn.functional.pad(scores, (0, widest - scores.shape[1])))
        whole = [part[:, : len(self._share(rank))] for rank, part in enumerate(parts)]
        return torch.cat(whole, 1).mul_(self.scale)

    def _share(self, rank: int) -> range:
        return share(self.vocab_size, rank, self.group.world)
