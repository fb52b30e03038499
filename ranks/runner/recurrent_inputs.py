"""Turns a step's plan into the metadata of recurrent layers: see `RecurrentMetadata`.

There are two sets of it. The first is for the forward pass. The second, whose fields begin with
`rollback_`, takes rejected drafts out of the state once the verdicts are known.
"""

from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from torch import Tensor

from lockstep.model.batch import RecurrentMetadata
from lockstep.ranks.runner.slot_table import NONE
from lockstep.scheduler.config import StateLayout
from lockstep.scheduler.step_plan import Entries, StepPlan, offsets, ranges, table

T = TypeVar("T")

# The most values that each field has for one sequence, or for one row.
SEQUENCE_FIELDS = {
    "sequences": 4,
    "initial_states": 1,
    "num_writes": 1,
    "rollback_sequences": 4,
    "rollback_initial_states": 1,
}
ROW_FIELDS = {
    "state_writes": 12,  # A row can have two snapshot writes beside its own state write.
    "rollback_state_writes": 4,
    "replay_rows": 1,
}
WIDTHS = SEQUENCE_FIELDS | ROW_FIELDS
POSITION_FIELDS = ("sequences", "rollback_sequences")  # Every fourth value is a position.


def prepare_fields(
    plan: StepPlan, entries: Entries, firsts: np.ndarray, starts: np.ndarray, layout: StateLayout
) -> dict[str, np.ndarray]:
    """Return the fields for one group's entries, given their first rows and first positions."""
    slots, is_prompt = entries.slot % layout.slots, ~entries.decoding
    initial_states = slots.copy()
    for index, new in _by_entry(plan.starts, entries):
        initial_states[index], is_prompt[index] = new.initial_state, False
    # With float16 state only one prompt is unfinished after a step, and it goes on in the next.
    # So two float32 buffers, used in turn, are enough to carry its state without rounding.
    fp32_buffers = np.where(is_prompt & layout.fp16_state, (plan.step - 1) % 2, NONE)
    owners, writes = _state_writes(plan, entries, firsts, layout)
    num_writes = np.bincount(owners, minlength=len(slots))
    return {
        "sequences": table(firsts, fp32_buffers, offsets(num_writes)[:-1], starts).T.ravel(),
        "initial_states": initial_states,
        "num_writes": num_writes,
        "state_writes": writes.T.ravel(),
        **_rollback_fields(entries, firsts, starts, layout),
    }


def view_metadata(tensors: dict[str, Tensor]) -> tuple[RecurrentMetadata, RecurrentMetadata]:
    """Return the metadata of the forward pass, and of the rollback."""
    forward, rollback = (
        RecurrentMetadata(
            sequences=tensors[f"{prefix}sequences"].view(-1, 4),
            initial_states=tensors[f"{prefix}initial_states"],
            num_writes=tensors["num_writes"],  # `Decoder.commit` replaces the rollback's.
            state_writes=tensors[f"{prefix}state_writes"].view(-1, 4),
            alarm_rows=tensors["last_known_row"],
        )
        for prefix in ("", "rollback_")
    )
    return forward, rollback


def _state_writes(
    plan: StepPlan, entries: Entries, firsts: np.ndarray, layout: StateLayout
) -> tuple[np.ndarray, np.ndarray]:
    """List where states are saved, in the order of the rows, and for each write its entry.

    From the first row that has logits, the state is rounded after every row, as it would be
    between steps of one row. That keeps the bits the same with and without drafts.
    """
    owners = np.arange(len(firsts)).repeat(1 + entries.num_drafts)
    depth = ranges(0 * firsts, 1 + entries.num_drafts)
    slots, rounds = entries.slot[owners] % layout.slots, entries.samples[owners]
    if layout.rollback_states:  # Keep the state before each draft, and leave the slot after all.
        is_last = depth == entries.num_drafts[owners]
        states = np.where(is_last, slots, layout.first_rollback_state(slots) + depth)
    else:  # Leave the slot before the drafts. The accepted ones are replayed.
        states = np.where(depth, NONE, slots)
    fp32_buffers = np.where(~rounds & layout.fp16_state, plan.step % 2, NONE)
    rows = (firsts + entries.num_tokens)[owners] + depth
    writes = table(owners, rows, states, fp32_buffers, rounds)
    if snapshots := [
        (index, firsts[index] + each.length - entries.start[index], each.state, NONE, False)
        for index, of_entry in _by_entry(plan.snapshot_writes, entries)
        for each in of_entry
    ]:
        writes = np.hstack([writes, np.transpose(snapshots)])
        writes = writes[:, np.lexsort(writes[::-1])]
    return writes[0], writes[1:]


def _rollback_fields(
    entries: Entries, firsts: np.ndarray, starts: np.ndarray, layout: StateLayout
) -> dict[str, np.ndarray]:
    slots, positions = entries.slot % layout.slots, starts + entries.num_tokens
    if layout.rollback_states:  # A scan of no rows, which copies one kept state to the slot.
        replay_rows, initial_states = slots[:0], layout.first_rollback_state(slots)
        sequences = table(0, NONE, np.arange(len(slots)), positions)
        writes = table(0, slots, NONE, False)
    else:
        replay_rows, initial_states = ranges(firsts + entries.num_tokens, entries.num_drafts), slots
        first_replayed = offsets(entries.num_drafts)[:-1]
        sequences = table(first_replayed, NONE, first_replayed, positions)
        after = 1 + np.arange(len(replay_rows))
        writes = table(after, slots.repeat(entries.num_drafts), NONE, True)
    return {
        "rollback_sequences": sequences.T.ravel(),
        "rollback_initial_states": initial_states,
        "rollback_state_writes": writes.T.ravel(),
        "replay_rows": replay_rows,
    }


def _by_entry(by_slot: dict[int, T], entries: Entries) -> Iterator[tuple[int, T]]:
    for slot, value in by_slot.items():
        if slot in entries.slot[(index := int(entries.slot.searchsorted(slot))) : index + 1]:
            yield index, value
