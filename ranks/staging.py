"""Turns a plan into the tensors that the model takes, with one copy to the device."""

from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from model.batch import SPAN_ROWS, Batch, Rows, Run
from scheduler.plan import StepPlan

# What padding holds: masked rows, empty spans, and sequences that want nothing.
PADDING = {
    "tokens": 0, "positions": -1, "slots": 0, "tables": 0, "spans": 0, "owners": 0, "scored": 0,
    "last_known": 0, "first_pick": -1, "following": 0, "drafts": 0, "propose": 0, "capacity": 0,
}  # fmt: skip
# Block tables come last, so that their length moves nothing else.
FIELDS = (*PADDING, "blocks")
ROW_FIELDS = ("tokens", "positions", "slots", "tables", "spans", "blocks")
# Triton compiles a kernel again for a tensor that does not start on 16 bytes.
ALIGNMENT = 4


@dataclass
class Staged:
    """A batch's fields, still on the host."""

    lists: dict[str, list[int]]
    runs: list[Run]

    def pad(self, size: int) -> None:
        """To `size` rows, spans, picks and sequences."""
        for name, filler in PADDING.items():
            length = 2 * size if name == "spans" else size
            self.lists[name] += [filler] * (length - len(self.lists[name]))

    def flat(self) -> Tensor:
        values = array("i")
        for name in FIELDS:
            values.fromlist(self.lists[name] + [0] * (-len(self.lists[name]) % ALIGNMENT))
        return torch.frombuffer(values, dtype=torch.int32)

    def view(self, flat: Tensor, most_drafts: int, most_proposed: int) -> Batch:
        """The batch within a copy of `flat()`. Block tables may run on to that copy's end."""
        tensors, at = {}, 0
        for name in PADDING:
            length = len(self.lists[name])
            tensors[name] = flat.narrow(0, at, length)
            at += length + -length % ALIGNMENT
        tensors |= {"spans": tensors["spans"].view(-1, 2), "blocks": flat[at:]}
        rows = Rows(**{name: tensors.pop(name) for name in ROW_FIELDS}, runs=self.runs)
        return Batch(rows, **tensors, most_drafts=most_drafts, most_proposed=most_proposed)


def lay_out(plan: StepPlan, block_size: int) -> Staged:
    lists: dict[str, list[int]] = {name: [] for name in FIELDS}
    runs = []
    for index, entry in enumerate(plan.entries):
        first, count, table = len(lists["tokens"]), entry.rows, len(lists["blocks"])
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
        lists["blocks"] += entry.blocks
        lists["owners"] += [index] * count
        lists["last_known"].append(first + len(entry.tokens) - 1)
        lists["first_pick"].append(len(lists["scored"]) if entry.scored else -1)
        lists["scored"] += range(end - entry.scored, end)
        lists["following"].append(entry.following or 0)
        lists["drafts"].append(len(entry.drafts))
        lists["propose"].append(entry.propose)
        lists["capacity"].append(len(entry.blocks) * block_size)
    return Staged(lists, runs)


def stage(plan: StepPlan, block_size: int, device: torch.device) -> Batch:
    staged = lay_out(plan, block_size)
    most = (max(staged.lists[name]) for name in ("drafts", "propose"))
    return staged.view(staged.flat().to(device, non_blocking=True), *most)
