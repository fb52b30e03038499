"""What is to be planned for, and the sizes that follow from a choice of batch, length and ring."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from model.kernels.types import Buffer
from model.layers.attention import Pools
from model.loading.dry_run import Survey
from ranks.options import Options
from ranks.preflight.available import Room
from ranks.sampling.gather_logits import LOGIT_ROWS
from scheduler.config import Limits, StateLayout

BLOCK_SIZE = 16
CPU_KV_BYTES = 2 << 30
# A step is never interrupted, so on a CPU a long one would stall every stream.
PREFILL_TOKENS = {"cpu": 1024, "cuda": 8192}
DEFAULT_DRAFTS = {"off": 0, "mtp": 1, "self": 2, "lookup": 4}
# A draft that is not verified costs nothing, unless recurrent state is kept for each.
STATELESS_LOOKUP_DRAFTS = 8
# See `Limits.reach`.
REACH = {"mtp": -1, "self": 0, "dflash": 1}
# On a CPU the queue's prompts take memory from the model, so they are limited.
CPU_QUEUE_TOKENS = 1 << 19


@dataclass(frozen=True)
class Case:
    model: Survey
    options: Options
    rooms: tuple[Room, ...]  # By rank.

    @property
    def world(self) -> int:
        return len(self.rooms)

    @property
    def on_cpu(self) -> bool:
        return self.rooms[0].device == "cpu"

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
    def halved(self) -> bool:
        return self.options.ssm_h_dtype == "f16-pool"

    @property
    def state_bytes(self) -> int:
        """One sequence's recurrent state."""
        footprint = self.model.footprint
        return footprint.h_values * (2 if self.halved else 4) + footprint.window_bytes

    @cached_property
    def block_size(self) -> int:
        """By default a block holds whole groups of every layer that compresses its tokens."""
        groups = (tokens for tokens, _ in self.model.footprint.grouped)
        return self.options.block_size or math.lcm(BLOCK_SIZE, *groups)

    @cached_property
    def block_bytes(self) -> int:
        return self.model.footprint.block_bytes(self.block_size)

    def budget(self, rank: int) -> int:
        return self.rooms[rank].budget(self.options.gpu_memory_utilization)

    def allowance(self, rank: int) -> int:
        """What a plan must fit: the budget, or free memory if the weights' size is not known."""
        return self.budget(rank) if self.model.weights_known else self.rooms[rank].free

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
    def contenders(self) -> list[int]:
        """The ranks that can be the tightest: rank 0, which has more to hold, and one worker."""

        def slack(rank: int) -> int:
            weights = self.model.weights(rank, self.world)
            return self.allowance(rank) - weights - self.rooms[rank].process

        return [0, *sorted(range(1, self.world), key=slack)[:1]]


@dataclass(frozen=True)
class Sizes:
    """All ranks have the same. Both the terms and the allocation are read from here."""

    case: Case
    batch: int
    length: int
    ring: int = 0
    blocks: int = 0

    @property
    def prefill(self) -> int:
        case = self.case
        asked = case.options.max_prefill_tokens or PREFILL_TOKENS[case.rooms[0].device]
        return min(asked, self.length) if case.recurrent else asked

    @property
    def scored(self) -> int:
        """A speculative step's rows, which is also the most that go through the head."""
        return self.batch * (self.case.drafts + 1)

    @property
    def rows(self) -> int:
        return max(self.prefill, self.scored)

    @property
    def head_buffer(self) -> Buffer:
        widest = -(-self.case.model.vocab_size // self.case.world)
        return Buffer("linear", widest, torch.float32)

    @property
    def sequence_bytes(self) -> int:
        """The blocks and the state of one sequence of full length."""
        return self.case.blocks_for(self.length) * self.case.block_bytes + self.case.state_bytes

    @property
    def queue_tokens(self) -> int | None:
        return max(CPU_QUEUE_TOKENS, self.length) if self.case.on_cpu else None

    def arena(self, rank: int) -> dict[Buffer, int]:
        """The rows in each buffer."""
        model = self.case.model
        rows = dict.fromkeys(model.footprint.buffers, self.rows)
        head = self.head_buffer._replace(width=model.head_rows(rank, self.case.world))
        return rows | {head: max(self.scored, LOGIT_ROWS, rows.get(head, 0))}

    def scan_scratch(self) -> dict[Buffer, int]:
        return dict.fromkeys(self.case.model.footprint.scan_buffers, self.rows)

    @cached_property
    def states(self) -> StateLayout:
        case, options = self.case, self.case.options
        return StateLayout(
            slots=self.batch,
            undo=case.drafts if options.ssm_rollback_mode == "snapshot" else 0,
            snapshots=options.ssm_cache_slots if options.enable_prefix_caching else 0,
            ring=self.ring,
            halved=case.halved,
        )

    def pools(self) -> Pools:
        case, size = self.case, self.case.block_size
        return Pools(
            blocks=self.blocks,
            block_size=size,
            positions=case.blocks_for(self.length) * size,
            states=self.states.count,
            h_dtype=torch.float16 if case.halved else torch.float32,
            replay_rows=0 if self.states.undo else self.batch * case.drafts,
        )

    def limits(self) -> Limits:
        case, options = self.case, self.case.options
        pinned = options.num_drafts or options.dflash_gamma
        return Limits(
            vocab_size=case.model.vocab_size,
            max_seq_len=self.length,
            max_batch_size=self.batch,
            max_queue_size=options.max_queue_size,
            token_budget=self.rows,
            prefill_budget=self.prefill,
            block_size=case.block_size,
            num_blocks=self.blocks,
            prefix_caching=options.enable_prefix_caching,
            propose=case.drafts * case.proposes,
            reach=REACH.get(case.method, 0),
            proposes_whole=case.method == "dflash",
            drafts_must_pay=options.speculative == "auto" or not pinned,
            states=self.states if case.recurrent else None,
            max_queue_tokens=self.queue_tokens,
        )
