"""The scheduler's settings, the layout of the pool of recurrent states, and its statistics."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from lockstep.scheduler.request import ErrorCode, Failure


@dataclass(frozen=True)
class StateLayout:
    """Says which index in the pool of recurrent states serves which purpose.

    In order, the pool holds: each slot's own state; one zero state, which is never written; each
    slot's rollback states, which undo rejected drafts; the prefix cache's snapshots; and each
    slot's ring of states that the loop detector can rewind to.
    """

    slots: int
    rollback_states: int = 0  # For each slot. With none, accepted drafts are replayed.
    snapshots: int = 0
    ring_depth: int = 0  # For each slot.
    fp16_state: bool = False  # Whether the state matrix, h, is stored in float16.

    @property
    def zero_state(self) -> int:
        return self.slots

    def first_rollback_state(self, slot: Any) -> Any:
        return self.zero_state + 1 + slot * self.rollback_states

    @property
    def first_snapshot(self) -> int:
        return int(self.first_rollback_state(self.slots))

    def first_in_ring(self, slot: int) -> int:
        return self.first_snapshot + self.snapshots + slot * self.ring_depth

    @property
    def count(self) -> int:
        return self.first_in_ring(self.slots)


@dataclass(frozen=True)
class SchedulerConfig:
    """The batch, the budgets and the pools are each attention group's. The queue is shared."""

    vocab_size: int
    max_seq_len: int
    max_batch_size: int
    # The most rows in a step. It is at least `max_batch_size`, so every sequence gets a row.
    token_budget: int
    # The most rows in a step that come from prompts.
    prefill_budget: int
    block_size: int
    # Enough for one sequence of full length at least, so the oldest can always finish.
    num_blocks: int
    prefix_caching: bool = True
    # The most drafts that a drafter on the ranks proposes for a sequence in a step.
    max_proposed: int = 0
    # To propose n drafts, that drafter writes n + this many positions past the verified rows.
    extra_lookahead_slots: int = -1
    # The drafter proposes all its drafts in one pass, so asking it for fewer saves nothing.
    block_drafter: bool = False
    # Whether `DraftPolicy` chooses the number of drafts in each step.
    adaptive_drafts: bool = False
    # None unless the model has recurrent layers.
    state_layout: StateLayout | None = None
    scheduling_policy: str = "fair"  # Or "priority" or "fcfs", under which tenants do not count.
    max_chunk: int | None = None  # The most rows of one prompt in a step.
    # The most positions that a step's prompt rows attend to, summed over the rows. None if a row
    # costs the same at any position.
    attention_budget: int | None = None
    # If set, `PrefillPacer` sizes prompt chunks beside decoding sequences, down to this many rows.
    min_paced_rows: int | None = None
    num_groups: int = 1
    min_routed_rows: int | None = None  # From this many rows in a group, a routed return pays.
    min_halved_rows: int | None = None  # And from this many, running a step as two halves.
    runs_ahead: bool = False  # Whether a step is planned and launched before the last has ended.
    # The numbers of rows that the ranks replay from graphs. Any other up to the last is padded.
    graph_sizes: tuple[int, ...] = ()
    # Whether log-probabilities are those that tokens are drawn by, and not the model's own.
    processed_logprobs: bool = False

    @property
    def total_slots(self) -> int:
        return self.num_groups * self.max_batch_size

    def runs_in_halves(self, rows: int) -> bool:
        return self.min_halved_rows is not None and rows >= self.min_halved_rows

    def slots_of(self, group: int) -> slice:
        return slice(group * self.max_batch_size, (group + 1) * self.max_batch_size)

    @cached_property
    def hash_lookahead(self) -> int:
        """How many tokens after a block its hash must cover.

        What a drafter caches at one position depends on the token at the next.
        """
        return min(self.max_proposed, 1)


class GroupStats(msgspec.Struct, array_like=True, gc=False):
    running: int
    kv_usage: float
    rows: int  # Since start-up.


class SchedulerStats(msgspec.Struct):
    """The first four fields are gauges. The rest are totals since start-up."""

    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    preempted_tokens: int = 0  # In the sequences that wait to be recomputed.
    steps: int = 0
    preemptions: int = 0
    overflows: int = 0  # Sequences that were computed again after a routed return.
    prefix_queries: int = 0
    prefix_hits: int = 0
    draft_runs: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    device_verdicts: int = 0
    host_verdicts: int = 0
    mismatches: int = 0
    faults: dict[tuple[str, str], int] = {}  # Mismatches, by rank or "none", and by part.
    not_finite: int = 0
    loops: dict[str, int] = {}  # By `LoopOutcome`.
    groups: list[GroupStats] = []

    def without_gauges(self) -> "SchedulerStats":
        return msgspec.structs.replace(
            self, running=0, waiting=0, kv_usage=0.0, preempted_tokens=0, groups=[]
        )

    def count_failure(self, failure: Failure) -> None:
        if failure.code is ErrorCode.VERDICT_MISMATCH:
            self.mismatches += 1
            for rank in failure.faulty_ranks or ("none",):
                key = str(rank), failure.part
                self.faults[key] = self.faults.get(key, 0) + 1
        elif failure.code is ErrorCode.NOT_FINITE:
            self.not_finite += 1
