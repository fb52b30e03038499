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
    """Turns tokens into the float32 residual. Every rank holds the whole table."""

    table: Tensor
    scale: float = 1.0
    num_residuals: int = 1  # With hyper-connections, each residual stream starts as a copy.

    def __call__(self, tokens: Tensor) -> Tensor:
        rows = self.table.index_select(0, tokens).float().mul_(self.scale)
        return rows.repeat(1, self.num_residuals) if self.num_residuals > 1 else rows


@dataclass(slots=True)
class LMHead:
    """The output projection. Each rank computes the logits of its own shard of the vocabulary."""

    ops: Kernels
    group: Group
    weight: PackedWeight
    vocab_size: int
    scale: float = 1.0  # It is positive, so the argmax does not need it.

    def __call__(self, hidden: Tensor) -> Tensor:
        """Return this rank's local logits, which are not yet scaled."""
        return self.ops.linear(hidden, self.weight)

    def argmax(self, local_logits: Tensor) -> Tensor:
        """Return each row's best token over all ranks' shards. This is a collective."""
        keys = self.ops.local_argmax(local_logits, self._shard(self.group.rank).start)
        return self.ops.global_argmax(self.group.all_gather(keys))

    def logits(self, local_logits: Tensor) -> Tensor:
        """Gather and scale the logits of the whole vocabulary. This is a collective."""
        if self.group.world_size == 1:
            return local_logits * self.scale
        widest = -(-self.vocab_size // self.group.world_size)
        padded = torch.nn.functional.pad(local_logits, (0, widest - local_logits.shape[1]))
        gathered = self.group.all_gather(padded)
        shards = [part[:, : len(self._shard(rank))] for rank, part in enumerate(gathered)]
        return torch.cat(shards, 1).mul_(self.scale)

    def _shard(self, rank: int) -> range:
        return shard_range(self.vocab_size, rank, self.group.world_size)
