"""The token embedding and the LM head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.collectives.expert_placement import shard_range
from lockstep.collectives.group import Group
from lockstep.model.evidence.tables import with_known_answers
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import Alarm, PackedWeight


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
        if self.scale != 1:
            self.ops.rewrite(logits, logits.mul_, self.scale)
        return logits

    def guarded(self, hidden: Tensor) -> Tensor:
        """Do the same for the rows of a step, and guard its buffers from here on."""
        if known := self.weight.known:
            self.ops.guards.report_to(known.alarm)
            self.ops.guards.add(hidden)
        return self(hidden)

    @property
    def shard(self) -> range:
        """The tokens whose logits this rank computes."""
        return shard_range(self.vocab_size, self.group.rank, self.group.world_size)

    def local_keys(self, local_logits: Tensor) -> Tensor:
        return self.ops.local_argmax(local_logits, self.shard.start)

    def argmax(self, local_logits: Tensor) -> Tensor:
        """Return each row's best token over all ranks' shards. This is a collective."""
        keys = self.group.all_gather(self.local_keys(local_logits))
        return self.ops.global_argmax(keys, self.vocab_size)

    def best_tokens(self, hidden: Tensor) -> Tensor:
        """Return the best token for each of this attention group's rows. This is a collective."""
        return self.group.own_rows(self.argmax(self(self.group.gather_rows(hidden))))

    def start_checks(self, wrong: Tensor) -> None:
        """Record the shard's known answers. From now on, any fault writes 1 to `wrong`."""
        ops = self.ops
        # Its rows are not the step's, so they all report to that one place.
        self.weight = with_known_answers(self.weight, ops, wrong, Alarm.at(wrong.expand(2, 1), 1))
        self(torch.zeros(1, self.weight.in_features, dtype=ops.dtype, device=ops.device))
