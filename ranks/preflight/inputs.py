"""What is to be planned for, and the sizes that follow from a choice of batch, length and ring."""

import math
from dataclasses import dataclass
from functools import cached_property

from model.loading.dry_run import ModelSizes
from ranks.options import Options
from ranks.preflight.available import AvailableMemory

BLOCK_SIZE = 16
CPU_KV_BYTES = 2 << 30
DEFAULT_DRAFTS = {"off": 0, "mtp": 1, "self": 2, "lookup": 4}
# A draft that is not verified costs nothing, unless recurrent state is kept for each.
STATELESS_LOOKUP_DRAFTS = 8
# See `Limits.reach`.
REACH = {"mtp": -1, "self": 0, "dflash": 1}


@dataclass(frozen=True)
class PlanInputs:
    model: ModelSizes
    options: Options
    memories: tuple[AvailableMemory, ...]  # By rank.

    @property
    def world_size(self) -> int:
        return len(self.memories)

    @property
    def on_cpu(self) -> bool:
        return self.memories[0].device == "cpu"

    @property
    def recurrent(self) -> bool:
        return self.model.footprint.recurrent_layers > 0

    @property
    def method(self) -> str:
        if self.options.speculative != "auto":
            return self.options.speculative
        return "dflash" if self.model.gamma else "mtp" if self.model.has_drafter else "lookup"

    @property
    def proposes(self) -> bool:
        """Whether the drafts are made on the device."""
        return self.method in REACH

    @property
    def drafts(self) -> int:
        if asked := self.model.gamma or self.options.num_drafts:
            return asked
        stateless = self.method == "lookup" and not self.recurrent
        return STATELESS_LOOKUP_DRAFTS if stateless else DEFAULT_DRAFTS[self.method]

    @property
    def fp16_state(self) -> bool:
        return self.options.ssm_h_dtype == "f16-pool"

    @property
    def state_bytes(self) -> int:
        """One sequence's recurrent state."""
        footprint = self.model.footprint
        return footprint.h_values * (2 if self.fp16_state else 4) + footprint.window_bytes

    @cached_property
    def block_size(self) -> int:
        """By default a block holds whole groups of every layer that compresses its tokens."""
        groups = (tokens for tokens, _ in self.model.footprint.grouped)
        return self.options.block_size or math.lcm(BLOCK_SIZE, *groups)

    @cached_property
    def block_bytes(self) -> int:
        return self.model.footprint.block_bytes(self.block_size)

    def budget(self, rank: int) -> int:
        return self.memories[rank].budget(self.options.gpu_memory_utilization)

    def allowance(self, rank: int) -> int:
        """What a plan must fit: the budget, or free memory if the weights' size is not known."""
        return self.budget(rank) if self.model.weights_known else self.memories[rank].free

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def most_blocks(self, batch: int, length: int) -> int:
        """What the KV cache takes if memory allows."""
        options, usable = self.options, batch * self.blocks_for(length)
        if not self.block_bytes:
            return usable
        if options.kv_cache_memory_bytes:
            return options.kv_cache_memory_bytes // self.block_bytes
        modest = max(CPU_KV_BYTES // self.block_bytes, self.blocks_for(options.max_seq_len or 0))
        return min(usable, modest) if self.on_cpu else usable

    @cached_property
    def tightest_ranks(self) -> list[int]:
        """The ranks that can be the tightest: rank 0, which has more to hold, and one worker."""

        def slack(rank: int) -> int:
            weights = self.model.weights(rank, self.world_size)
            return self.allowance(rank) - weights - self.memories[rank].process

        return [0, *sorted(range(1, self.world_size), key=slack)[:1]]
