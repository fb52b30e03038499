"""Turns a plan into the tensors that the model takes, with one copy to the device."""

from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from model.batch import SPAN_ROWS, Batch, Rows, Run
from ranks.runner import recurrent_inputs
from scheduler.config import StateLayout
from scheduler.step_plan import StepPlan

# What padding holds: masked rows, empty spans, and sequences that want nothing.
PADDING = {
    "tokens": 0, "positions": -1, "slots": 0, "tables": 0, "spans": 0, "owners": 0, "scored": 0,
    "last_known": 0, "first_pick": -1, "following": 0, "drafts": 0, "propose": 0, "capacity": 0,
}  # fmt: skip
WIDTHS = dict.fromkeys(PADDING, 1) | {"spans": 2} | recurrent_inputs.FIELDS
ROW_FIELDS = ("tokens", "positions", "slots", "tables", "owners", "spans", "blocks")
SEQUENCE_FIELDS = (
    "last_known", "first_pick", "following", "drafts", "propose", "capacity",
    "walks", "sources", "counts", "undo_walks", "undo_sources",
)  # fmt: skip
# Triton compiles a kernel again for a tensor that does not start on 16 bytes.
ALIGNMENT = 4


@dataclass
class Staged:
    """A batch's fields, still on the host."""

    lists: dict[str, list[int]]
    blocks: list[int]  # They come last, so that their length moves nothing else.
    runs: list[Run]
    block_size: int
    states: StateLayout | None

    def pad(self, size: int, slots: int, most_drafts: int) -> None:
        """To `size` rows and spans, and as many sequences and picks as such a step can have."""
        counts = dict.fromkeys(SEQUENCE_FIELDS, slots)
        counts |= {"scored": slots * (most_drafts + 1), "replayed": slots * most_drafts}
        for name, values in self.lists.items():
            length = WIDTHS[name] * min(size, counts.get(name, size))
            values += [PADDING.get(name, 0)] * (length - len(values))

    def flat(self) -> Tensor:
        flat = array("i")
        for values in (*self.lists.values(), self.blocks):
            flat.fromlist(values + [0] * (-len(values) % ALIGNMENT))
        return torch.frombuffer(flat, dtype=torch.int32)

    def view(self, flat: Tensor, most_drafts: int, most_proposed: int) -> Batch:
        """The batch within a copy of `flat()`. Block tables may run on to that copy's end."""
        tensors, at = {}, 0
        for name, values in self.lists.items():
            tensors[name] = flat.narrow(0, at, len(values))
            at += len(values) + -len(values) % ALIGNMENT
        tensors |= {"spans": tensors["spans"].view(-1, 2), "blocks": flat[at:]}
        scan = undo = replayed = None
        if self.states:
            scan, undo = recurrent_inputs.view_scans(tensors)
            if most_drafts and not self.states.undo:
                replayed = tensors["replayed"]
        by_row = {name: tensors[name] for name in ROW_FIELDS}
        return Batch(
            Rows(**by_row, runs=self.runs, scan=scan, replayed=replayed),
            **{name: tensors[name] for name in PADDING if name not in by_row},
            most_drafts=most_drafts,
            most_proposed=most_proposed,
            block_size=self.block_size,
            undo=undo if most_drafts else None,
        )


def lay_out(plan: StepPlan, block_size: int, states: StateLayout | None) -> Staged:
    lists: dict[str, list[int]] = {name: [] for name in PADDING}
    blocks: list[int] = []
    runs = []
    for index, entry in enumerate(plan.entries):
        first, count, table = len(lists["tokens"]), entry.rows, len(blocks)
        end = first + count
        runs.append(Run(range(first, end), range(table, table + len(entry.blocks))))
        lists["tokens"] += entry.tokens + entry.drafts
        lists["positions"] += range(entry.start, entry.start + count)
        for write in entry.writes:
            slot = write.block * block_size + write.offset
            lists["slots"] += range(slot, slot + write.count)
        lists["tables"] += [table] * count
        for row in range(first, end, SPAN_ROWS):
            lists["spans"] += row, min(SPAN_ROWS, end - row)
        blocks += entry.blocks
        lists["owners"] += [index] * count
        lists["last_known"].append(first + len(entry.tokens) - 1)
        lists["first_pick"].append(len(lists["scored"]) if entry.scored else -1)
        lists["scored"] += range(end - entry.scored, end)
        lists["following"].append(entry.following or 0)
        lists["drafts"].append(len(entry.drafts))
        lists["propose"].append(entry.propose)
        lists["capacity"].append(len(entry.blocks) * block_size)
    if states:
        lists |= recurrent_inputs.lay_out_scans(plan, states)
    return Staged(lists, blocks, runs, block_size, states)


def stage(
    plan: StepPlan, block_size: int, device: torch.device, states: StateLayout | None = None
) -> Batch:
    staged = lay_out(plan, block_size, states)
    most = (max(staged.lists[name]) for name in ("drafts", "propose"))
    return staged.view(staged.flat().to(device, non_blocking=True), *most)
