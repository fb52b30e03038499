"""Makes plans from a table with a column for each slot, which lasts from step to step."""

from array import array
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np

from lockstep.scheduler.step_plan import (
    ARMED,
    DECODING,
    SAMPLES,
    Entries,
    SlotStart,
    SnapshotWrite,
    StepPlan,
)


class PlanBuilder:
    def __init__(self, slots_per_group: int, num_groups: int, block_size: int) -> None:
        self._slots_per_group, self._block_size = slots_per_group, block_size
        self._table = np.zeros((len(Entries._fields), num_groups * slots_per_group), np.int32)
        self.next = Entries(*self._table)  # Each slot's next entry.
        self.is_due = np.zeros(len(self.next.slot), bool)  # Whether that is in the next plan.
        self.next.slot[:] = range(len(self.is_due))
        # The rest of that plan, by slot.
        self.snapshot_writes: dict[int, list[SnapshotWrite]] = {}
        self.lookup_drafts: dict[int, list[int]] = {}
        self._starts: dict[int, SlotStart] = {}
        self._prompt_tokens: dict[int, list[int]] = {}
        self._new_blocks: dict[int, list[int]] = {}

    def start_slot(self, slot: int, start: SlotStart, admission: int, position: int) -> None:
        self._starts[slot], entry = start, self.next
        entry.admission[slot], entry.start[slot], entry.capacity[slot] = admission, position, 0

    def send_blocks(self, slot: int, blocks: list[int]) -> None:
        """Give the ranks those of a slot's blocks that they lack. A long context has thousands."""
        known = self.next.capacity.item(slot) // self._block_size
        new = self._new_blocks.setdefault(slot, [])
        for place in range(known, len(blocks)):
            new += slot, place, blocks[place]
        self.next.capacity[slot] = len(blocks) * self._block_size

    def send_one_each(self, slots: list[int], blocks: list[int]) -> None:
        """Give the ranks one more block for each of these slots, which have had none this step."""
        places = (self.next.capacity[slots] // self._block_size).tolist()
        for slot, place, block in zip(slots, places, blocks, strict=True):
            self._new_blocks[slot] = [slot, place, block]
        self.next.capacity[slots] += self._block_size

    def add_chunk(
        self, slot: int, tokens: list[int], next_token: int, num_to_propose: int, flags: int
    ) -> None:
        self._prompt_tokens[slot] = tokens
        self._add(slot, len(tokens), next_token, num_to_propose, flags)

    def add_decoding(self, slots: np.ndarray, armed: np.ndarray, num_to_propose: int) -> None:
        self._add(slots, 1, SAMPLES, num_to_propose, DECODING + ARMED * armed)

    def drop(self, slot: int) -> None:
        """Take a slot's entry out of the next plan. The slot must then start again."""
        self.is_due[slot] = False
        for by_slot in self._parts():
            by_slot.pop(slot, None)

    def build(self, step: int, **fields: Any) -> StepPlan:
        """Return the plan, and move each of its slots on as if all drafts will pass."""
        due, num_drafts = self.is_due.nonzero()[0], self.next.num_drafts
        prompts, lookups = sorted(self._prompt_tokens.items()), sorted(self.lookup_drafts.items())
        plan = StepPlan(
            step,
            self._table.take(due, 1).tobytes(),
            self._slots_per_group,
            prompt_tokens=_packed([tokens for _, tokens in prompts]),
            lookup_drafts=_packed([drafts[: num_drafts[slot]] for slot, drafts in lookups]),
            new_blocks=_packed(self._new_blocks.values()),
            starts=dict(self._starts),
            snapshot_writes=dict(self.snapshot_writes),
            **fields,
        )
        self.next.start[due] += plan.entries.num_rows
        self.is_due[:] = False
        for by_slot in self._parts():
            by_slot.clear()
        return plan

    def _add(self, at: Any, num_tokens: int, next_token: int, to_propose: int, flags: Any) -> None:
        entry, self.is_due[at] = self.next, True
        entry.num_tokens[at], entry.num_drafts[at], entry.flags[at] = num_tokens, 0, flags
        entry.next_prompt_token[at], entry.num_to_propose[at] = next_token, to_propose

    def _parts(self) -> tuple[dict[int, Any], ...]:
        own = self._starts, self._prompt_tokens, self._new_blocks
        return *own, self.snapshot_writes, self.lookup_drafts


def _packed(runs: Iterable[list[int]]) -> bytes:
    return array("i", [*chain.from_iterable(runs)]).tobytes()
