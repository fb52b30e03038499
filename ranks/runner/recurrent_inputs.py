"""Turns a plan into the walks that recurrent layers take: see `RecurrentMetadata`."""

from torch import Tensor

from model.batch import RecurrentMetadata
from scheduler.config import StateLayout
from scheduler.step_plan import ScheduledSequence, StepPlan

NONE = -1
# Each field's most values for a row or a sequence. A row can have two saves beside its own stop.
FIELDS = {
    "walks": 4,
    "sources": 1,
    "counts": 1,
    "stops": 12,
    "undo_walks": 4,
    "undo_sources": 1,
    "undo_stops": 4,
    "replayed": 1,
}

Stop = tuple[int, int, int, int]


def lay_out_scans(plan: StepPlan, states: StateLayout) -> dict[str, list[int]]:
    lists: dict[str, list[int]] = {name: [] for name in FIELDS}
    first = 0
    for entry in plan.entries:
        stops = _stops(entry, first, states, plan.step)
        # A prompt that goes on is in consecutive steps, and no other one is.
        staged = states.fp16_state and not (entry.starts_slot or entry.decoding)
        stage = (plan.step - 1) % 2 if staged else NONE
        lists["walks"] += first, stage, len(lists["stops"]) // 4, entry.start
        lists["sources"].append(entry.initial_state if entry.starts_slot else entry.slot)
        lists["counts"].append(len(stops))
        lists["stops"] += (value for stop in stops for value in stop)

        known = entry.start + len(entry.tokens)
        lists["undo_walks"] += len(lists["replayed"]), NONE, len(lists["undo_stops"]) // 4, known
        if states.rollback_states:
            lists["undo_sources"].append(states.first_rollback_state(entry.slot))
            lists["undo_stops"] += 0, entry.slot, NONE, False
        else:
            lists["undo_sources"].append(entry.slot)
            for row in range(first + len(entry.tokens), first + entry.num_rows):
                lists["replayed"].append(row)
                lists["undo_stops"] += len(lists["replayed"]), entry.slot, NONE, True
        first += entry.num_rows
    return lists


def _stops(entry: ScheduledSequence, first: int, states: StateLayout, step: int) -> list[Stop]:
    """From the first row that is scored, the state rounds as it would between steps of one row."""
    stops = [
        (first + save.length - entry.start, save.state, NONE, 0) for save in entry.snapshot_writes
    ]
    known, drafts = first + len(entry.tokens), len(entry.drafts)
    if not entry.num_logits:
        stops.append((known, entry.slot, step % 2 if states.fp16_state else NONE, 0))
    elif states.rollback_states:
        kept = [
            *(states.first_rollback_state(entry.slot) + draft for draft in range(drafts)),
            entry.slot,
        ]
        stops += [(known + row, state, NONE, 1) for row, state in enumerate(kept)]
    else:
        stops += [(known + row, NONE if row else entry.slot, NONE, 1) for row in range(drafts + 1)]
    return sorted(stops)


def view_scans(tensors: dict[str, Tensor]) -> tuple[RecurrentMetadata, RecurrentMetadata]:
    """The step's scan, and the one that a commit completes."""
    counts = tensors["counts"]
    scan, undo = (
        RecurrentMetadata(
            tensors[f"{kind}walks"].view(-1, 4),
            tensors[f"{kind}sources"],
            counts,
            tensors[f"{kind}stops"].view(-1, 4),
        )
        for kind in ("", "undo_")
    )
    return scan, undo
