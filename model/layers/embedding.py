"""The token embedding and the LM head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.collectives.expert_placement import shard_range
from lockstep.collectives.group import Group
from lockstep.model.evidence.tables import with_known_answers
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import PackedWeight


@dataclass(slots=True)
class Embedding:
    """Turns tokens into the float32 residual. Every rank holds the whole table."""

    table: Tensor
    scale: float = 1.0
    num_residuals: int = 1  # With hyper-connections, each residual stream starts as a copy.

    def __call__(self, tokens: Tensor) -> Tensor:
        rows = self.table.index_select(0, tokens).float()
        if self.scale != 1:
            rows.mul_(self.scale)
        return rows.repeat(1, self.num_residuals) if self.num_residuals > 1 else rows


@dataclass(slots=True)
class LMHead:
    """The output projection. Each rank computes the logits of its own shard of the vocabulary."""

    ops: Kernels
    group: Group
    weight: PackedWeight
    vocab_size: int
    scale: float = 1.0

    def __call__(self, hidden: Tensor) -> Tensor:
        """Return this rank's local logits.

        They are scaled before any argmax, because scaling can round two logits to one.
        """
        logits = self.ops.linear(hidden, self.weight)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    @property
    def shard(self) -> range:
        """The tokens whose logits this rank computes."""
        return self._shard_of(self.group.rank)

    def local_keys(self, local_logits: Tensor) -> Tensor:
        return self.ops.local_argmax(local_logits, self.shard.start)

    def gather_keys(self, local_logits: Tensor) -> Tensor:
        """Return every rank's best key for each row. This is a collective."""
        return self.group.all_gather(self.local_keys(local_logits))

    def argmax(self, local_logits: Tensor) -> Tensor:
        """Return each row's best token over all ranks' shards. This is a collective."""
        return self.ops.global_argmax(self.gather_keys(local_logits), self.vocab_size)

    def best_tokens(self, hidden: Tensor) -> Tensor:
        """Return the best token for each of this attention group's rows. This is a collective."""
        return self.group.own_rows(self.argmax(self(self.group.gather_rows(hidden))))

    def gather_logits(self, local_logits: Tensor) -> Tensor:
        """Return the logits of the whole vocabulary. On several ranks this is a collective."""
        if self.group.world_size == 1:
            return local_logits
        widest = -(-self.vocab_size // self.group.world_size)
        padded = torch.nn.functional.pad(local_logits, (0, widest - local_logits.shape[1]))
        gathered = self.group.all_gather(padded)
        shards = [part[:, : len(self._shard_of(rank))] for rank, part in enumerate(gathered)]
        return torch.cat(shards, 1)

    def start_checks(self, wrong: Tensor) -> None:
        """Record the shard's known answers. From now on, a miss writes 1 to `wrong`."""
        self.weight = with_known_answers(self.weight, self.ops.dtype, wrong)
        ops = self.ops
        self(torch.zeros(1, self.weight.in_features, dtype=ops.dtype, device=ops.device))

    def _shard_of(self, rank: int) -> range:
        return shard_range(self.vocab_size, rank, self.group.world_size)
