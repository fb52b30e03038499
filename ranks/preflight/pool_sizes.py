"""The sizes of all pools that follow from a batch size, a context length and a ring depth."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from lockstep.model.footprint import Footprint
from lockstep.model.kernels.types import Buffer
from lockstep.model.layers.base import Pools
from lockstep.ranks.cost.thresholds import Thresholds
from lockstep.ranks.preflight.attention_budget import attention_budget
from lockstep.ranks.preflight.inputs import EXTRA_LOOKAHEAD_SLOTS, PlanInputs
from lockstep.ranks.sampling.sampler import LOGIT_ROWS
from lockstep.scheduler.config import SchedulerConfig, StateLayout

# A step is never interrupted, so on a CPU a long one would stall every stream.
DEFAULT_PREFILL_TOKENS = {"cpu": 1024, "cuda": 8192}
# Every rank's experts take the rows of all attention groups, so the groups share those defaults,
# down to this many tokens for each.
MIN_DEFAULT_PREFILL_TOKENS = 128
# With fewer rows than this for each expert, a CPU's step would mostly wait for memory.
ROWS_PER_EXPERT = 8
WARM_UP_TOKENS = 128  # One token, and room for any drafter's rows.
# On a CPU the waiting prompts share memory with the model. A GPU's host has room for 64 of 262,144.
QUEUE_TOKENS = {"cpu": 1 << 19, "cuda": 1 << 24}


@dataclass(frozen=True)
class PoolSizes:
    """The planner's choices, which are the same on every rank, and are for one attention group.

    The plan counts its bytes from this record, and start-up allocates from it, so the two agree.
    """

    inputs: PlanInputs
    batch_size: int
    max_seq_len: int
    ring_depth: int = 0
    num_blocks: int = 0

    @property
    def prefill_budget(self) -> int:
        """The most prompt tokens in one step."""
        inputs = self.inputs
        default = DEFAULT_PREFILL_TOKENS[inputs.memories[0].device] // inputs.num_groups
        tokens = inputs.options.max_prefill_tokens or max(default, MIN_DEFAULT_PREFILL_TOKENS)
        return min(tokens, self.max_seq_len) if inputs.recurrent else tokens

    @property
    def _min_paced_rows(self) -> int:
        model = self.inputs.model
        return ROWS_PER_EXPERT * model.num_experts // (model.footprint.top_k or model.num_experts)

    @property
    def max_logits(self) -> int:
        """The most rows that go through the LM head in a step: each sequence's token and drafts."""
        return self.batch_size * (self.inputs.max_drafts + 1)

    @property
    def token_budget(self) -> int:
        """The most rows in one step."""
        return max(self.prefill_budget, self.max_logits)

    @cached_property
    def thresholds(self) -> Thresholds:
        return self.inputs.thresholds.up_to(self.token_budget)

    @property
    def total_slots(self) -> int:
        return self.inputs.num_groups * self.batch_size

    @property
    def total_logits(self) -> int:
        """The most rows that go through the LM head, from all groups."""
        return self.inputs.num_groups * self.max_logits

    @property
    def kv_tokens(self) -> int:
        """The tokens that the KV caches of all groups hold."""
        return self.inputs.num_groups * self.num_blocks * self.inputs.block_size

    @property
    def transfer_bytes(self) -> int:
        """The room for one tensor from a trainer. On a CPU that tensor may be float32."""
        inputs = self.inputs
        itemsize = torch.float32.itemsize if inputs.on_cpu else inputs.model.itemsize
        return inputs.model.largest_tensor * itemsize if inputs.options.enable_weight_updates else 0

    def smallest(self) -> "PoolSizes":
        """Return sizes that are just enough for a warm-up step."""
        short = PoolSizes(self.inputs, 1, min(self.max_seq_len, WARM_UP_TOKENS))
        return replace(short, num_blocks=short.blocks_per_sequence)

    def dispatched_rows(self, rows: int) -> int:
        """Return the rows, padding included, that reach the experts if each group has `rows`."""
        groups = self.inputs.groups
        return rows if groups.num_groups == 1 else self.inputs.world_size * groups.share(rows)

    @property
    def logits_buffer(self) -> Buffer:
        """The output of the largest shard of the LM head."""
        largest_shard = -(-self.inputs.model.vocab_size // self.inputs.world_size)
        return Buffer("linear", largest_shard, torch.float32)

    @property
    def blocks_per_sequence(self) -> int:
        """The KV blocks of one sequence of full length."""
        return self.inputs.blocks_for(self.max_seq_len)

    @property
    def max_blocks(self) -> int:
        """The blocks that the KV cache gets if memory allows."""
        return self.inputs.max_blocks(self.batch_size, self.max_seq_len)

    @property
    def sequence_bytes(self) -> int:
        """The size of one full-length sequence's KV blocks and recurrent state."""
        return self.blocks_per_sequence * self.inputs.block_bytes + self.inputs.state_bytes

    @property
    def max_queue_tokens(self) -> int:
        """The most prompt tokens that may wait."""
        return max(QUEUE_TOKENS[self.inputs.memories[0].device], self.max_seq_len)

    def arena(self, rank: int, footprint: Footprint) -> dict[Buffer, int]:
        """Return the number of rows in each activation buffer of a rank with that footprint."""
        model = self.inputs.model
        rows = dict.fromkeys(footprint.buffers, self.token_budget)
        if self.inputs.num_groups > 1:
            dispatched = self.dispatched_rows(self.token_budget)
            rows |= dict.fromkeys(footprint.dispatch_buffers, dispatched)
            if self.thresholds.routed and model.back_end == "native":
                dtype, width = self.inputs.sizer.dtype, footprint.top_k * footprint.expert_width
                rows[Buffer("expert outputs", width, dtype)] = dispatched
        logits = self.logits_buffer._replace(width=model.lm_head_rows(rank, self.inputs.world_size))
        # The LM head shares its buffer with any other GEMM of the same width.
        rows[logits] = max(self.total_logits, LOGIT_ROWS, rows.get(logits, 0))
        return rows

    def recurrent_scratch(self, footprint: Footprint) -> dict[Buffer, int]:
        """Return the number of rows in each of the recurrent kernels' working buffers."""
        return dict.fromkeys(footprint.recurrent_buffers, self.token_budget)

    @cached_property
    def state_layout(self) -> StateLayout:
        """The layout of the pool of recurrent states."""
        inputs, options = self.inputs, self.inputs.options
        return StateLayout(
            slots=self.batch_size,
            rollback_states=inputs.max_drafts if options.ssm_rollback_mode == "snapshot" else 0,
            snapshots=options.ssm_cache_slots if options.enable_prefix_caching else 0,
            ring_depth=self.ring_depth,
            fp16_state=inputs.fp16_state,
        )

    def pools(self) -> Pools:
        """Return the sizes with which the layers allocate their caches and states."""
        inputs = self.inputs
        return Pools(
            blocks=self.num_blocks,
            block_size=inputs.block_size,
            positions=self.blocks_per_sequence * inputs.block_size,
            states=self.state_layout.count,
            h_dtype=torch.float16 if inputs.fp16_state else torch.float32,
            replay_rows=0
            if self.state_layout.rollback_states
            else self.batch_size * inputs.max_drafts,
        )

    @property
    def _runs_ahead(self) -> bool:
        """A CPU's kernels run in the host's own thread, so there it would only delay the tokens.

        The state to rewind a loop to must be saved before a token that is known.
        """
        options = self.inputs.options
        if self.inputs.recurrent and options.content_loop_watchdog:
            return False
        wanted = options.async_scheduling
        return not self.inputs.on_cpu if wanted is None else wanted

    def scheduler_config(self) -> SchedulerConfig:
        """Return the limits that keep the scheduler within these pools."""
        inputs, options = self.inputs, self.inputs.options
        drafts_were_given = options.num_drafts or options.dflash_gamma
        return SchedulerConfig(
            vocab_size=inputs.model.vocab_size,
            max_seq_len=self.max_seq_len,
            max_batch_size=self.batch_size,
            token_budget=self.token_budget,
            prefill_budget=self.prefill_budget,
            block_size=inputs.block_size,
            num_blocks=self.num_blocks,
            prefix_caching=options.enable_prefix_caching,
            max_proposed=inputs.max_drafts if inputs.drafts_on_device else 0,
            extra_lookahead_slots=EXTRA_LOOKAHEAD_SLOTS.get(inputs.speculative_method, 0),
            block_drafter=inputs.speculative_method == "dflash",
            adaptive_drafts=options.speculative == "auto" or not drafts_were_given,
            state_layout=self.state_layout if inputs.recurrent else None,
            scheduling_policy=options.scheduling_policy,
            max_chunk=options.long_prefill_token_threshold or None,
            attention_budget=attention_budget(inputs),
            min_paced_rows=self._min_paced_rows if options.adaptive_prefill else None,
            num_groups=inputs.num_groups,
            min_routed_rows=self.thresholds.routed,
            min_halved_rows=self.thresholds.halved,
            runs_ahead=self._runs_ahead,
            processed_logprobs=options.logprobs_mode == "processed_logprobs",
        )
