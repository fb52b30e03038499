"""The sizes of all pools that follow from a batch size, a context length and a ring depth."""

from dataclasses import dataclass
from functools import cached_property

import torch

from model.kernels.types import Buffer
from model.layers.base import Pools
from ranks.preflight.inputs import REACH, PlanInputs
from ranks.sampling.gather_logits import LOGIT_ROWS
from scheduler.config import SchedulerConfig, StateLayout

# A step is never interrupted, so on a CPU a long one would stall every stream.
PREFILL_TOKENS = {"cpu": 1024, "cuda": 8192}
# On a CPU the queue's prompts take memory from the model, so they are limited.
CPU_QUEUE_TOKENS = 1 << 19


@dataclass(frozen=True)
class PoolSizes:
    """All ranks have the same. Both the terms and the allocation are read from here."""

    inputs: PlanInputs
    batch: int
    length: int
    ring: int = 0
    blocks: int = 0

    @property
    def prefill(self) -> int:
        case = self.inputs
        asked = case.options.max_prefill_tokens or PREFILL_TOKENS[case.memories[0].device]
        return min(asked, self.length) if case.recurrent else asked

    @property
    def max_logits(self) -> int:
        """A speculative step's rows, which is also the most that go through the head."""
        return self.batch * (self.inputs.drafts + 1)

    @property
    def rows(self) -> int:
        return max(self.prefill, self.max_logits)

    @property
    def head_buffer(self) -> Buffer:
        widest = -(-self.inputs.model.vocab_size // self.inputs.world_size)
        return Buffer("linear", widest, torch.float32)

    @property
    def sequence_bytes(self) -> int:
        """The blocks and the state of one sequence of full length."""
        return (
            self.inputs.blocks_for(self.length) * self.inputs.block_bytes + self.inputs.state_bytes
        )

    @property
    def queue_tokens(self) -> int | None:
        return max(CPU_QUEUE_TOKENS, self.length) if self.inputs.on_cpu else None

    def arena(self, rank: int) -> dict[Buffer, int]:
        """The rows in each buffer."""
        model = self.inputs.model
        rows = dict.fromkeys(model.footprint.buffers, self.rows)
        head = self.head_buffer._replace(width=model.head_rows(rank, self.inputs.world_size))
        return rows | {head: max(self.max_logits, LOGIT_ROWS, rows.get(head, 0))}

    def scan_scratch(self) -> dict[Buffer, int]:
        return dict.fromkeys(self.inputs.model.footprint.scan_buffers, self.rows)

    @cached_property
    def states(self) -> StateLayout:
        case, options = self.inputs, self.inputs.options
        return StateLayout(
            slots=self.batch,
            rollback_states=case.drafts if options.ssm_rollback_mode == "snapshot" else 0,
            snapshots=options.ssm_cache_slots if options.enable_prefix_caching else 0,
            ring_depth=self.ring,
            fp16_state=case.fp16_state,
        )

    def pools(self) -> Pools:
        case, size = self.inputs, self.inputs.block_size
        return Pools(
            blocks=self.blocks,
            block_size=size,
            positions=case.blocks_for(self.length) * size,
            states=self.states.count,
            h_dtype=torch.float16 if case.fp16_state else torch.float32,
            replay_rows=0 if self.states.rollback_states else self.batch * case.drafts,
        )

    def scheduler_config(self) -> SchedulerConfig:
        case, options = self.inputs, self.inputs.options
        pinned = options.num_drafts or options.dflash_gamma
        return SchedulerConfig(
            vocab_size=case.model.vocab_size,
            max_seq_len=self.length,
            max_batch_size=self.batch,
            max_queue_size=options.max_queue_size,
            token_budget=self.rows,
            prefill_budget=self.prefill,
            block_size=case.block_size,
            num_blocks=self.blocks,
            prefix_caching=options.enable_prefix_caching,
            max_proposed=case.drafts * case.proposes,
            extra_lookahead_slots=REACH.get(case.method, 0),
            block_drafter=case.method == "dflash",
            adaptive_drafts=options.speculative == "auto" or not pinned,
            state_layout=self.states if case.recurrent else None,
            max_queue_tokens=self.queue_tokens,
        )
