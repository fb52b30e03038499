"""What a plan is made from: the model's sizes, the options, and every rank's memory."""

import math
from dataclasses import dataclass
from functools import cached_property

import msgspec

from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.model.loading.dry_run import ModelSizer, ModelSizes
from lockstep.ranks.cost.devices import USUAL_CPU, USUAL_GPU
from lockstep.ranks.cost.thresholds import Thresholds, thresholds
from lockstep.ranks.options import Options
from lockstep.ranks.preflight.available import AvailableMemory
from lockstep.ranks.preflight.units import FLOAT16_BYTES, FLOAT32_BYTES, GIB
from lockstep.ranks.replicas import attention_groups

DEFAULT_BLOCK_SIZE = 16
# By default the KV cache on a CPU stays modest, rather than take all that the host has left.
DEFAULT_CPU_KV_BYTES = 2 * GIB
DEFAULT_DRAFTS = {"off": 0, "mtp": 1, "self": 2, "lookup": 4}
# Without recurrent state to keep for each draft, one that is never verified costs nothing.
STATELESS_LOOKUP_DRAFTS = 8
# The methods that draft on the device, each with its `SchedulerConfig.extra_lookahead_slots`.
EXTRA_LOOKAHEAD_SLOTS = {"mtp": -1, "self": 0, "dflash": 1}


@dataclass(frozen=True)
class PlanInputs:
    """The facts that the planner cannot change, and the defaults that follow from them."""

    sizer: ModelSizer
    options: Options
    memories: tuple[AvailableMemory, ...]  # By rank.

    @cached_property
    def groups(self) -> AttentionGroups:
        return attention_groups(self.options, self.world_size, self.sizer.back_end)

    @cached_property
    def model(self) -> ModelSizes:
        return self.sizer(self.groups.tp_size)

    @cached_property
    def thresholds(self) -> Thresholds:
        device = USUAL_CPU if self.on_cpu else USUAL_GPU
        return thresholds(self.model, self.groups, self.options, device)

    @property
    def world_size(self) -> int:
        return len(self.memories)

    @property
    def num_groups(self) -> int:
        return self.options.data_parallel_size

    @property
    def rank_step(self) -> int:
        """What any number of ranks must be a multiple of, with these options."""
        return self.num_groups * (self.options.attention_replicas or 1)

    @property
    def least_options(self) -> Options:
        """The options, but for an `auto` batch one of 1, which fits as well and plans quicker."""
        is_auto = self.options.max_batch_size == "auto"
        return msgspec.structs.replace(self.options, max_batch_size=1) if is_auto else self.options

    @property
    def on_cpu(self) -> bool:
        return self.memories[0].device == "cpu"

    @property
    def recurrent(self) -> bool:
        """Whether the model has layers with recurrent state."""
        return self.model.footprint.recurrent_layers > 0

    @property
    def speculative_method(self) -> str:
        """The speculative method, with `auto` resolved."""
        if self.options.speculative != "auto":
            return self.options.speculative
        if self.model.gamma:
            return "dflash"
        return "mtp" if self.model.has_drafter else "lookup"

    @property
    def drafts_on_device(self) -> bool:
        """Whether a model makes the drafts. Prompt lookup makes them on rank 0's host."""
        return self.speculative_method in EXTRA_LOOKAHEAD_SLOTS

    @property
    def max_drafts(self) -> int:
        """The most drafts that a sequence has in one step."""
        if requested := self.model.gamma or self.options.num_drafts:
            return requested
        if self.speculative_method == "lookup" and not self.recurrent:
            return STATELESS_LOOKUP_DRAFTS
        return DEFAULT_DRAFTS[self.speculative_method]

    @property
    def fp16_state(self) -> bool:
        return self.options.ssm_h_dtype == "f16-pool"

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent state, over all layers."""
        footprint = self.model.footprint
        h_bytes = footprint.h_values * (FLOAT16_BYTES if self.fp16_state else FLOAT32_BYTES)
        return h_bytes + footprint.window_bytes

    @cached_property
    def block_size(self) -> int:
        """The tokens in a KV block.

        Some layers compress a group of tokens into one entry. The default holds whole groups.
        """
        group_sizes = (tokens for tokens, _ in self.model.footprint.compressed_entries)
        return self.options.block_size or math.lcm(DEFAULT_BLOCK_SIZE, *group_sizes)

    @cached_property
    def block_bytes(self) -> int:
        """The size of one KV block, over all layers. It is 0 for a model without a KV cache."""
        return self.model.footprint.block_bytes(self.block_size)

    def budget(self, rank: int) -> int:
        """Return the bytes that `--gpu-memory-utilization` lets the rank use."""
        return self.memories[rank].budget(self.options.gpu_memory_utilization)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def max_blocks(self, batch_size: int, max_seq_len: int) -> int:
        """Return the number of blocks that the KV cache gets if memory allows."""
        full_batch = batch_size * self.blocks_for(max_seq_len)
        if not self.block_bytes:
            return full_batch
        if self.options.kv_cache_memory_bytes:
            return self.options.kv_cache_memory_bytes // self.block_bytes
        if not self.on_cpu:
            return full_batch
        # The default gives way to one sequence of a length that the user asked for.
        requested_sequence = self.blocks_for(self.options.max_seq_len or 0)
        return min(full_batch, max(DEFAULT_CPU_KV_BYTES // self.block_bytes, requested_sequence))

    @cached_property
    def tightest_ranks(self) -> list[int]:
        """The only ranks that a plan need be checked against.

        Rank 0 is one, because it has more to hold than a worker. The workers hold the same pools,
        so the other is the worker with the least left beside its weights and its process.
        """

        def left_for_pools(rank: int) -> int:
            weights = self.model.weights(rank, self.world_size)
            return self.budget(rank) - weights - self.memories[rank].process

        workers = range(1, self.world_size)
        return [0, min(workers, key=left_for_pools)] if workers else [0]
