"""Turns a step's plan into the metadata of recurrent layers: see `RecurrentMetadata`.

There are two sets of it. The first is for the forward pass. The second, whose fields begin with
`rollback_`, takes rejected drafts out of the state once the verdicts are known.
"""

from typing import NamedTuple

from torch import Tensor

from lockstep.model.batch import RecurrentMetadata
from lockstep.ranks.runner.slot_table import NONE, Rows
from lockstep.scheduler.config import StateLayout
from lockstep.scheduler.step_plan import Entries, StepPlan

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


class StateWrite(NamedTuple):
    """One row of `RecurrentMetadata.state_writes`."""

    before_row: int
    state: int
    fp32_buffer: int = NONE
    # Whether the scan goes on from the state as it is stored, which for float16 is rounded.
    rounds: bool = False


def prepare_fields(rows: Rows, indexes: range, layout: StateLayout) -> dict[str, list[int]]:
    """Return the fields for those of the plan's entries, which are one group's."""
    fields: dict[str, list[int]] = {name: [] for name in WIDTHS}
    first_row = 0
    for index in indexes:
        entry, start = rows.plan.entry(index), rows.start.item(index)
        _add_forward(fields, rows.plan, entry, first_row, start, layout)
        _add_rollback(fields, entry, first_row, start, layout)
        first_row += entry.num_rows
    return fields


def view_metadata(tensors: dict[str, Tensor]) -> tuple[RecurrentMetadata, RecurrentMetadata]:
    """Return the metadata of the forward pass, and of the rollback."""
    forward, rollback = (
        RecurrentMetadata(
            sequences=tensors[f"{prefix}sequences"].view(-1, 4),
            initial_states=tensors[f"{prefix}initial_states"],
            num_writes=tensors["num_writes"],  # `Decoder.commit` replaces the rollback's.
            state_writes=tensors[f"{prefix}state_writes"].view(-1, 4),
        )
        for prefix in ("", "rollback_")
    )
    return forward, rollback


def _add_forward(
    fields: dict[str, list[int]],
    plan: StepPlan,
    entry: Entries,
    first_row: int,
    start: int,
    layout: StateLayout,
) -> None:
    # With float16 state only one prompt is unfinished after a step, and it goes on in the next.
    # So two float32 buffers, used in turn, are enough to carry its state without rounding.
    new = plan.starts.get(entry.slot)
    continues_prompt = not (new or entry.decoding)
    fp32_buffer = (plan.step - 1) % 2 if layout.fp16_state and continues_prompt else NONE
    writes = _state_writes(plan, entry, first_row, layout)
    fields["sequences"] += first_row, fp32_buffer, len(fields["state_writes"]) // 4, start
    fields["initial_states"].append(new.initial_state if new else entry.slot % layout.slots)
    fields["num_writes"].append(len(writes))
    for write in writes:
        fields["state_writes"] += write


def _state_writes(
    plan: StepPlan, entry: Entries, first_row: int, layout: StateLayout
) -> list[StateWrite]:
    """List where the sequence's state is saved in this step, in the order of its rows.

    From the first row that has logits, the state is rounded after every row, as it would be
    between steps of one row. That keeps the bits the same with and without drafts.
    """
    writes = [
        StateWrite(first_row + snapshot.length - entry.start, snapshot.state)
        for snapshot in plan.snapshot_writes.get(entry.slot, ())
    ]
    first_draft_row, num_drafts = first_row + entry.num_tokens, entry.num_drafts
    slot = entry.slot % layout.slots
    if not entry.num_logits:
        fp32_buffer = plan.step % 2 if layout.fp16_state else NONE
        return sorted([*writes, StateWrite(first_draft_row, slot, fp32_buffer)])
    if layout.rollback_states:  # Keep the state before each draft, and leave the slot after all.
        first_state = layout.first_rollback_state(slot)
        states = [*range(first_state, first_state + num_drafts), slot]
    else:  # Leave the slot before the drafts. The accepted ones are replayed.
        states = [slot] + [NONE] * num_drafts
    for row, state in enumerate(states, first_draft_row):
        writes.append(StateWrite(row, state, rounds=True))
    return sorted(writes)


def _add_rollback(
    fields: dict[str, list[int]], entry: Entries, first_row: int, start: int, layout: StateLayout
) -> None:
    replay_rows, writes = fields["replay_rows"], fields["rollback_state_writes"]
    first_position, slot = start + entry.num_tokens, entry.slot % layout.slots
    fields["rollback_sequences"] += len(replay_rows), NONE, len(writes) // 4, first_position
    if layout.rollback_states:  # A scan of no rows, which copies one kept state to the slot.
        fields["rollback_initial_states"].append(layout.first_rollback_state(slot))
        writes += StateWrite(0, slot)
        return
    fields["rollback_initial_states"].append(slot)
    for row in range(first_row + entry.num_tokens, first_row + entry.num_rows):
        replay_rows.append(row)
        writes += StateWrite(len(replay_rows), slot, rounds=True)
