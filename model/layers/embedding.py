"""The token embedding and the LM head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from collectives.expert_placement import shard_range
from collectives.group import Group
from model.kernels.interface import Kernels
from model.kernels.types import PackedWeight


@dataclass(slots=True)
class Embedding:
    table: Tensor
    scale: float = 1.0
    num_residuals: int = 1

    def __call__(self, tokens: Tensor) -> Tensor:
        rows = self.table.index_select(0, tokens).float().mul_(self.scale)
        return rows.repeat(1, self.num_residuals) if self.num_residuals > 1 else rows


@dataclass(slots=True)
class LMHead:
    """The output head. Each rank scores its own share of the vocabulary."""

    ops: Kernels
    group: Group
    matrix: PackedWeight
    vocab_size: int
    scale: float = 1.0  # Positive, so an argmax can do without it.

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.ops.linear(hidden, self.matrix)

    def argmax(self, scores: Tensor) -> Tensor:
        keys = self.ops.local_argmax(scores, self._share(self.group.rank).start)
        return self.ops.global_argmax(self.group.all_gather(keys))

    def logits(self, scores: Tensor) -> Tensor:
        """Whole rows of logits, from each rank's scores."""
        if self.group.world_size == 1:
            return scores * self.scale
        widest = -(-self.vocab_size // self.group.world_size)
        parts = self.group.all_gather(
            torch.nn.functional.pad(scores, (0, widest - scores.shape[1]))
        )
        whole = [part[:, : len(self._share(rank))] for rank, part in enumerate(parts)]
        return torch.cat(whole, 1).mul_(self.scale)

    def _share(self, rank: int) -> range:
        return shard_range(self.vocab_size, rank, self.group.world_size)
