"""One attention group's slots, blocks and running sequences, and its part of each plan.

Running sequences get their share of a step's rows oldest first: one token and its drafts when
decoding, or the next part of the prompt. When the KV cache is full, the least important sequence is
preempted: of those with the highest `priority` value, the one that arrived last.
"""

from collections.abc import Callable

from lockstep.scheduler.cache.block_pool import BlockPool
from lockstep.scheduler.cache.prefix_cache import PrefixCache
from lockstep.scheduler.config import GroupStats, SchedulerConfig
from lockstep.scheduler.prefill_budget import PrefillBudget
from lockstep.scheduler.sequence import NO_SLOT, Sequence
from lockstep.scheduler.sequence_planner import SequencePlanner
from lockstep.scheduler.step_plan import ScheduledSequence
from lockstep.scheduler.waiting_queue import precedence


class GroupScheduler:
    """For each step, call `begin_step`, and then `admit` for as long as it `has_room`."""

    def __init__(
        self, index: int, config: SchedulerConfig, preempt: Callable[[Sequence], None]
    ) -> None:
        """`preempt` must free a sequence's slot, and put it back in the queue."""
        self.index = index
        self.block_pool = BlockPool(config.num_blocks)
        self.prefix_cache = PrefixCache(config, self.block_pool)
        self.running: list[Sequence] = []  # In the order of their admission.
        self.free_slots = list(reversed(range(config.max_batch_size)))
        self._config = config
        self._preempt = preempt
        self._planner = SequencePlanner(config, self.block_pool, self.prefix_cache)
        self._earlier_rows = 0

        # The step that is being planned, or that was planned last.
        self.entries: list[ScheduledSequence] = []
        self.num_rows = self.prompt_rows = 0
        self._taking_part: list[Sequence] = []
        self._prefill = PrefillBudget(0, 0)
        self._num_to_propose = 0
        self._has_preempted = False

    def stats(self) -> GroupStats:
        usage = 1 - self.block_pool.num_free / self.block_pool.size
        return GroupStats(len(self.running), usage, self._earlier_rows + self.num_rows)

    @property
    def is_open(self) -> bool:
        """Whether it takes new sequences. Right after a preemption, one would cause the next."""
        return bool(self.free_slots) and not self._has_preempted

    @property
    def has_room(self) -> bool:
        """Whether this step has rows left for another prompt."""
        return self._prefill.rows > 0 and self.num_rows < self._config.token_budget

    def begin_step(self, resting: set[Sequence], max_prompt_rows: int, num_to_propose: int) -> None:
        """Plan the running sequences, but for those that are `resting`."""
        self._earlier_rows += self.num_rows
        self.entries, self.num_rows, self.prompt_rows = [], 0, 0
        self._taking_part = [sequence for sequence in self.running if sequence not in resting]
        self._prefill = PrefillBudget(max_prompt_rows, self._config.attention_budget)
        self._num_to_propose, self._has_preempted = num_to_propose, False
        self._plan_the_rest()

    def admit(self, sequence: Sequence) -> None:
        """Give a sequence that has its blocks a slot, and a place in this step."""
        sequence.group, sequence.slot = self.index, self.free_slots.pop()
        sequence.starts_slot = True
        self.running.append(sequence)
        self._taking_part.append(sequence)
        self._plan_the_rest()

    def free_slot(self, sequence: Sequence) -> None:
        """Take back a sequence's slot and blocks."""
        self.running.remove(sequence)
        self.free_slots.append(sequence.slot)
        self.block_pool.free(sequence.block_table.blocks)
        sequence.slot, sequence.plain_decode = NO_SLOT, False

    def _plan_the_rest(self) -> None:
        entries, sequences, planner = self.entries, self._taking_part, self._planner
        num_to_propose, budget = self._num_to_propose, self._config.token_budget
        lookahead_slots = self._config.lookahead_slots(num_to_propose)
        while (index := len(entries)) < len(sequences):
            sequence = sequences[index]
            if entry := planner.plan_plain_decode(sequence, num_to_propose, lookahead_slots):
                entries.append(entry)
                self.num_rows += 1
                continue
            # Each newer sequence needs a row.
            max_rows = budget - self.num_rows - (len(sequences) - index - 1)
            max_prompt_rows = self._prefill.max_rows(sequence.block_table.length)
            entry = planner.plan(sequence, max_rows, max_prompt_rows, num_to_propose, index)
            if entry is None:
                self._make_room()
                continue
            entries.append(entry)
            self.num_rows += entry.num_rows
            if not entry.decoding:
                self.prompt_rows += len(entry.tokens)
                goes_on = entry.next_prompt_token is not None
                self._prefill = self._prefill.after(entry.start, len(entry.tokens), goes_on)

    def _make_room(self) -> None:
        self._has_preempted = True
        victim = max(self.running, key=precedence)
        if victim in self._taking_part:
            if (place := self._taking_part.index(victim)) < len(self.entries):
                self.num_rows -= self.entries.pop(place).num_rows
            del self._taking_part[place]
        self._preempt(victim)
