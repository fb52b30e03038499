"""One attention group: its slots, blocks and prefix cache, and its prompts' rows in each step."""

from lockstep.scheduler.cache.block_pool import BlockPool
from lockstep.scheduler.cache.prefix_cache import PrefixCache
from lockstep.scheduler.config import GroupStats, SchedulerConfig
from lockstep.scheduler.fair_queue import FairQueue
from lockstep.scheduler.prefill_budget import Division, PrefillBudget, Prompt, canonical_rows
from lockstep.scheduler.sequence import NO_SLOT, Sequence


class GroupScheduler:
    """For each step, call `begin_step`, `admit` for each newcomer, and then `end_step`."""

    def __init__(self, index: int, config: SchedulerConfig, queue: FairQueue) -> None:
        self.index = index
        self.block_pool = BlockPool(config.num_blocks)
        self.prefix_cache = PrefixCache(config, self.block_pool)
        self.running: list[Sequence] = []  # In the order of their admission.
        self.free_slots = list(range(config.total_slots)[config.slots_of(index)])[::-1]
        self._config = config
        self._queue = queue
        self._rows_so_far = 0
        self._prompts: list[Sequence] = []  # Those that have known tokens left to plan.

        # The step that is being planned.
        self.has_run_out = False  # Of blocks. A new sequence would cause the next preemption.
        self._decoding_rows = self._paced_rows = 0
        self._chunks: dict[Sequence, int] = {}
        self._undivided: list[Sequence] = []  # The prompts that have not had their turn.
        self._division = self._divide(0)

    def stats(self) -> GroupStats:
        usage = 1 - self.block_pool.num_free / self.block_pool.size
        return GroupStats(len(self.running), usage, self._rows_so_far)

    @property
    def is_open(self) -> bool:
        """Whether it takes new sequences."""
        return bool(self.free_slots) and not self.has_run_out

    @property
    def prompt_rows(self) -> int:
        return sum(self._chunks.values())

    def has_rows_for(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence would get rows in this step."""
        division = self._division
        if not division.budget.max_rows(0):
            return False
        if division.max_unfinished and not self._undivided:
            return True
        start = self.prefix_cache.hit_length(sequence)
        new = Prompt(sequence, start, len(sequence.tokens) - start)
        chunks = division.chunks(self._in_order(new))
        return any(rows for prompt, rows, _ in chunks if prompt is new)

    def begin_step(self, decoding_rows: int, paced_rows: int, is_paced: bool) -> None:
        """Prompts get only `paced_rows` if a stream, or a prompt that passes them, would wait."""
        config, self._undivided = self._config, list(self._prompts)
        self._decoding_rows, self._paced_rows = decoding_rows, paced_rows
        if self._prompts or self._queue.has_ready:
            rows = paced_rows if is_paced else config.prefill_budget
            self._division = self._divide(min(rows, config.token_budget - decoding_rows))

    def order_with(self, sequence: Sequence) -> list[Prompt]:
        """List the prompts that go before a waiting sequence that has its blocks, and then it."""
        prompts = self._in_order(new := _prompt(sequence))
        return prompts[: prompts.index(new) + 1]

    def admit(self, sequence: Sequence, prompts: list[Prompt]) -> None:
        """Give a sequence a slot, and rows to the prompts that `order_with` has listed."""
        sequence.group, sequence.slot = self.index, self.free_slots.pop()
        self.running.append(sequence)
        self.restart(sequence)
        self._undivided.append(sequence)
        self._give_rows(prompts)
        if self._undivided and self._chunks[sequence] == prompts[-1].rows:
            budget = self._division.budget
            paced = budget._replace(rows=min(budget.rows, self._paced_rows))
            self._division = self._division._replace(budget=paced)

    def restart(self, sequence: Sequence) -> None:
        """Have a running sequence's tokens from `planned` on computed, as a prompt."""
        sequence.starts_slot = True
        self._prompts.append(sequence)

    def end_step(self) -> dict[Sequence, int]:
        """Return the rows of each prompt in this step."""
        if self._undivided:
            self._give_rows(self._in_order())
        chunks, rows = self._chunks, self._decoding_rows + self.prompt_rows
        if chunks and self._config.graph_sizes:
            rows -= self._shorten(rows)
        self._prompts = [each for each in self._prompts if chunks.get(each) != _prompt(each).rows]
        self._chunks, self._rows_so_far, self.has_run_out = {}, self._rows_so_far + rows, False
        return chunks

    def free_slot(self, sequence: Sequence) -> None:
        """Take back a sequence's slot and blocks, and any rows that it has been given."""
        for sequences in (self.running, self._prompts, self._undivided):
            if sequence in sequences:
                sequences.remove(sequence)
        self._chunks.pop(sequence, None)
        if sequence is self._division.oldest:
            self._division = self._division._replace(oldest=None)
        self.free_slots.append(sequence.slot)
        self.block_pool.free(sequence.blocks)
        sequence.slot = NO_SLOT

    def _divide(self, rows: int) -> Division:
        config, layout = self._config, self._config.state_layout
        budget = PrefillBudget(rows, config.attention_budget)
        return Division(
            budget,
            oldest=min(self._prompts, key=lambda each: each.starts_slot, default=None),
            kept=budget.oldest_share(),
            max_chunk=config.max_chunk or rows,
            max_unfinished=1 if layout and layout.fp16_state else config.max_batch_size,
        )

    def _in_order(self, *new: Prompt) -> list[Prompt]:
        prompts = [*map(_prompt, self._undivided), *new]
        return sorted(prompts, key=lambda each: self._queue.urgency(each.sequence, each.rows))

    def _give_rows(self, prompts: list[Prompt]) -> None:
        for (sequence, _, _), rows, left in self._division.chunks(prompts):
            self._division = left
            self._undivided.remove(sequence)
            if rows:
                self._chunks[sequence] = rows
                self._queue.charge(sequence, rows - 1)

    def _shorten(self, rows: int) -> int:
        """Cut the last chunk so that the step is not padded. Returns the rows that are put off."""
        sequence, length = next(reversed(self._chunks.items()))
        is_cut = length < _prompt(sequence).rows
        excess = rows - canonical_rows(rows, self._config.graph_sizes, is_cut)
        if excess >= length or not (is_cut or self._division.max_unfinished):
            return 0
        self._chunks[sequence] -= excess
        return excess


def _prompt(sequence: Sequence) -> Prompt:
    return Prompt(sequence, sequence.planned, len(sequence.tokens) - sequence.planned)
