"""One attention group: its slots, blocks and prefix cache, and its rows in each step.

Sequences that decode get their rows first, oldest first. Prompts then share what is left, in the
order that `FairQueue` gives.
"""

from collections.abc import Callable

from lockstep.scheduler.cache.block_pool import BlockPool
from lockstep.scheduler.cache.prefix_cache import PrefixCache
from lockstep.scheduler.config import GroupStats, SchedulerConfig
from lockstep.scheduler.fair_queue import FairQueue
from lockstep.scheduler.prefill_budget import Division, PrefillBudget, Prompt
from lockstep.scheduler.sequence import NO_SLOT, Sequence
from lockstep.scheduler.sequence_planner import SequencePlanner
from lockstep.scheduler.step_plan import ScheduledSequence


class GroupScheduler:
    """For each step, call `begin_step`, `admit` for each newcomer, and then `end_step`."""

    def __init__(
        self,
        index: int,
        config: SchedulerConfig,
        queue: FairQueue,
        preempt: Callable[[Sequence], None],
    ) -> None:
        """`preempt` must free a sequence's slot, and put it back in the queue."""
        self.index = index
        self.block_pool = BlockPool(config.num_blocks)
        self.prefix_cache = PrefixCache(config, self.block_pool)
        self.running: list[Sequence] = []  # In the order of their admission.
        self.free_slots = list(reversed(range(config.max_batch_size)))
        self._config = config
        self._queue = queue
        self._preempt = preempt
        self._planner = SequencePlanner(config, self.block_pool, self.prefix_cache)
        self._earlier_rows = 0

        # The step that is being planned, or that was planned last.
        self.entries: dict[Sequence, ScheduledSequence] = {}
        self.num_rows = self.prompt_rows = 0
        self.has_run_out = False  # Of blocks. A new sequence would cause the next preemption.
        self._prompts: list[Sequence] = []  # The unfinished ones that have had no rows in it yet.
        self._division = self._divide(0)
        self._num_to_propose = 0

    def stats(self) -> GroupStats:
        usage = 1 - self.block_pool.num_free / self.block_pool.size
        return GroupStats(len(self.running), usage, self._earlier_rows + self.num_rows)

    @property
    def is_open(self) -> bool:
        """Whether it takes new sequences."""
        return bool(self.free_slots) and not self.has_run_out

    def has_rows_for(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence would get rows in this step."""
        division = self._division
        if not division.budget.max_rows(0):
            return False
        if division.max_unfinished and not self._prompts:
            return True
        start = self.prefix_cache.hit_length(sequence)
        new = Prompt(sequence, start, len(sequence.tokens) - start)
        chunks = division.chunks(self._in_order(new))
        return any(rows for prompt, rows, _ in chunks if prompt is new)

    def begin_step(self, resting: set[Sequence], max_prompt_rows: int, num_to_propose: int) -> None:
        """Plan the sequences that decode, but for those that are `resting`."""
        self._earlier_rows += self.num_rows
        self.entries, self.num_rows, self.prompt_rows = {}, 0, 0
        self._num_to_propose, self.has_run_out = num_to_propose, False
        decoding, self._prompts = [], []
        for sequence in self.running:
            if not (sequence.plain_decode or sequence.decoding):
                self._prompts.append(sequence)
            elif sequence not in resting:
                decoding.append(sequence)
        self._plan_decoding(decoding)
        budget = self._config.token_budget
        self._division = self._divide(min(max_prompt_rows, budget - self.num_rows))

    def order_with(self, sequence: Sequence) -> list[Prompt]:
        """List the prompts that go before a waiting sequence that has its blocks, and then it."""
        prompts = self._in_order(new := _prompt(sequence))
        return prompts[: prompts.index(new) + 1]

    def admit(self, sequence: Sequence, prompts: list[Prompt]) -> None:
        """Give a sequence a slot, and plan the prompts that `order_with` has listed."""
        sequence.group, sequence.slot = self.index, self.free_slots.pop()
        sequence.starts_slot = True
        self.running.append(sequence)
        self._prompts.append(sequence)
        self._plan_prompts(prompts)

    def end_step(self) -> None:
        if self._prompts:
            self._plan_prompts(self._in_order())

    def withdraw(self, sequence: Sequence) -> None:
        """Preempt a sequence while the step is being planned."""
        if entry := self.entries.pop(sequence, None):
            self.num_rows -= entry.num_rows
            self.prompt_rows -= 0 if entry.decoding else len(entry.tokens)
        if sequence in self._prompts:
            self._prompts.remove(sequence)
        if sequence is self._division.oldest:
            self._division = self._division._replace(oldest=None)
        self._preempt(sequence)

    def free_slot(self, sequence: Sequence) -> None:
        """Take back a sequence's slot and blocks."""
        self.running.remove(sequence)
        self.free_slots.append(sequence.slot)
        self.block_pool.free(sequence.block_table.blocks)
        sequence.slot, sequence.plain_decode = NO_SLOT, False

    def _plan_decoding(self, sequences: list[Sequence]) -> None:
        entries, planner, num_to_propose = self.entries, self._planner, self._num_to_propose
        lookahead_slots = self._config.lookahead_slots(num_to_propose)
        # Drafts leave a row for every slot that has none yet.
        spare_rows = self._config.token_budget - len(self.running)
        for index, sequence in enumerate(sequences):
            entry = planner.plan_plain_decode(sequence, num_to_propose, lookahead_slots)
            while entry is None and sequence.slot != NO_SLOT:
                if not (entry := planner.plan(sequence, 1, spare_rows, num_to_propose, index)):
                    self.has_run_out = True
                    self.withdraw(max(self.running, key=self._queue.unimportance))
            if entry:
                entries[sequence] = entry
                self.num_rows += 1 + len(entry.drafts)
                spare_rows -= len(entry.drafts)

    def _divide(self, rows: int) -> Division:
        config, layout = self._config, self._config.state_layout
        budget = PrefillBudget(rows, config.attention_budget)
        return Division(
            budget,
            oldest=self._prompts[0] if self._prompts else None,
            kept=budget.oldest_share(),
            max_chunk=config.max_chunk or rows,
            max_unfinished=1 if layout and layout.fp16_state else config.max_batch_size,
        )

    def _in_order(self, *new: Prompt) -> list[Prompt]:
        prompts = [*map(_prompt, self._prompts), *new]
        return sorted(prompts, key=lambda each: self._queue.urgency(each.sequence, each.rows))

    def _plan_prompts(self, prompts: list[Prompt]) -> None:
        for (sequence, _, _), rows, left in self._division.chunks(prompts):
            self._division = left
            self._prompts.remove(sequence)
            if not rows:
                continue
            entry = self._planner.plan(sequence, rows, 0, self._num_to_propose, len(self.entries))
            assert entry  # It got blocks for all its known tokens when it was admitted.
            self.entries[sequence] = entry
            self.num_rows += rows
            self.prompt_rows += 0 if entry.decoding else rows
            self._queue.charge(sequence, rows - 1)


def _prompt(sequence: Sequence) -> Prompt:
    return Prompt(sequence, sequence.block_table.length, sequence.num_uncomputed)
