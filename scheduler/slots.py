"""What the scheduler knows of each running sequence, as columns by slot."""

from dataclasses import dataclass

import numpy as np

from lockstep.scheduler.cache.prefix_cache import StepSnapshots
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.plan_builder import PlanBuilder
from lockstep.scheduler.sequence import Sequence
from lockstep.scheduler.speculation.cost_model import StepShape
from lockstep.scheduler.step_plan import StepPlan


@dataclass(slots=True)
class Step:
    """A plan, with what the scheduler needs when its results come."""

    plan: StepPlan
    sequences: np.ndarray  # These two are by entry.
    tenures: np.ndarray
    lookups: dict[int, list[int]]  # By slot, all the drafts that were found, verified or not.
    snapshots: dict[int, StepSnapshots]  # By group.
    prompt_rows: int  # The most of any group.
    shape: StepShape | None  # None if it has prompt rows.


class Slots:
    def __init__(self, config: SchedulerConfig) -> None:
        self.builder = PlanBuilder(config.max_batch_size, config.num_groups, config.block_size)
        count = config.total_slots
        self.sequences, self.request_ids, self.tokens = np.empty((3, count), object)
        self.num_stopping = np.zeros(config.vocab_size, np.int32)  # By token: those that it ends.
        # The position of its answer's last possible token, and what its prompt found cached.
        self.end, self.cached_tokens = np.zeros((2, count), np.int32)
        # Its entries that are in flight, and their drafts.
        self.in_flight, self.slack = np.zeros((2, count), np.int32)
        # It rises when the slot is freed or rewound. That makes any entry in flight void.
        self.tenure = np.zeros(count, np.int64)
        self.decoding = np.zeros(count, bool)  # All its known tokens have been planned.
        self.armed, self.arming_may_change = np.zeros((2, count), bool)
        self.is_plain = np.zeros(count, bool)  # A token needs only to be appended to it.
        self._config = config

    def take(self, sequence: Sequence) -> None:
        slot, request, config = sequence.slot, sequence.request, self._config
        self.sequences[slot], self.request_ids[slot] = sequence, request.id
        self.tokens[slot] = sequence.tokens
        self.num_stopping[list(request.stop_tokens)] += 1
        self.end[slot], self.cached_tokens[slot] = sequence.max_length - 1, sequence.cached_tokens
        has_state = config.state_layout or config.max_proposed
        self.is_plain[slot] = not (
            sequence.loop_detector or request.sampling.reasoning or has_state
        )

    def void(self, slot: int) -> None:
        """Give up all that has been planned for a slot."""
        self.tenure[slot] += 1
        self.in_flight[slot] = self.slack[slot] = self.decoding[slot] = 0
        self.builder.drop(slot)

    def free(self, slot: int) -> None:
        self.void(slot)
        self.num_stopping[list(self.sequences[slot].request.stop_tokens)] -= 1
        self.sequences[slot] = self.tokens[slot] = None

    def is_live(self, step: Step) -> np.ndarray:
        """Return for each entry whether its sequence still wants it."""
        return np.asarray(self.tenure[step.plan.entries.slot] == step.tenures)

    def launch(self, plan: StepPlan) -> None:
        entries = plan.entries
        self.in_flight[entries.slot] += 1
        if plan.max_drafts:
            self.slack[entries.slot] += entries.num_drafts

    def land(self, step: Step, accepted: np.ndarray) -> np.ndarray:
        """Move the slots back by their rejected drafts. Returns what `is_live` does."""
        entries, is_live = step.plan.entries, self.is_live(step)
        slots, num_drafts = entries.slot[is_live], entries.num_drafts[is_live]
        self.in_flight[slots] -= 1
        if step.plan.max_drafts:
            self.slack[slots] -= num_drafts
            self.builder.next.start[slots] -= num_drafts - accepted[is_live]
        return is_live
