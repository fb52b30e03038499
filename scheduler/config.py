"""What the scheduler works within, and what it counts."""

from dataclasses import dataclass

import msgspec


@dataclass(frozen=True)
class StateLayout:
    """The places in the pool of recurrent states, in this order: each slot's own state, a blank
    one that is never written, those that undo drafts, the prefix snapshots, and the rings."""

    slots: int
    rollback_states: int = 0  # For each slot. With none, accepted drafts are replayed.
    snapshots: int = 0
    ring_depth: int = 0  # For each slot.
    fp16_state: bool = False  # Whether h is stored in float16.

    @property
    def zero_state(self) -> int:
        return self.slots

    def first_rollback_state(self, slot: int) -> int:
        return self.zero_state + 1 + slot * self.rollback_states

    @property
    def first_snapshot(self) -> int:
        return self.first_rollback_state(self.slots)

    def first_in_ring(self, slot: int) -> int:
        return self.first_snapshot + self.snapshots + slot * self.ring_depth

    @property
    def count(self) -> int:
        return self.first_in_ring(self.slots)


@dataclass(frozen=True)
class SchedulerConfig:
    vocab_size: int
    max_seq_len: int
    max_batch_size: int
    max_queue_size: int
    token_budget: int  # Rows in a step: at least one for each sequence...
    prefill_budget: int  # ...and at most this many of them from prompts.
    block_size: int
    num_blocks: int  # At least one full-length sequence's, so the oldest can always finish.
    prefix_caching: bool = True
    max_proposed: int = 0  # Drafts that the model's own drafter makes for a sequence in a step.
    extra_lookahead_slots: int = (
        -1
    )  # To make them, it caches that many positions and this many more.
    block_drafter: bool = False  # Fewer cost it no less.
    adaptive_drafts: bool = False
    state_layout: StateLayout | None = None  # For a model with recurrent layers.
    max_queue_tokens: int | None = None

    @property
    def hash_lookahead(self) -> int:
        """A model's drafter caches, at each position, something of the token after it."""
        return min(self.max_proposed, 1)


class SchedulerStats(msgspec.Struct):
    """The first three are levels; the rest are totals since start-up."""

    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    steps: int = 0
    preemptions: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    draft_runs: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    device_verdicts: int = 0
    host_verdicts: int = 0
    mismatches: int = 0
    loops: dict[str, int] = {}  # By what came of them.
