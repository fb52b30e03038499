"""Turns a plan into the tensors that the model takes, with one copy to the device."""

from array import array
from collections import defaultdict

import torch

from model.batch import SPAN_ROWS, Batch, Rows, Run
from scheduler.plan import StepPlan

ROW_FIELDS = ("tokens", "positions", "slots", "tables", "spans", "blocks")
BATCH_FIELDS = (
    "owners", "scored", "last_known", "first_pick", "following", "drafts", "propose", "capacity",
)  # fmt: skip


def stage(plan: StepPlan, block_size: int, device: torch.device) -> Batch:
    lists: dict[str, list[int]] = defaultdict(list)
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

    names = ROW_FIELDS + BATCH_FIELDS
    flat = array("i")
    for name in names:
        flat.fromlist(lists[name])
    parts = (
        torch.frombuffer(flat, dtype=torch.int32).to(device).split([len(lists[n]) for n in names])
    )
    tensors = dict(zip(names, parts, strict=True))
    tensors["spans"] = tensors["spans"].view(-1, 2)
    return Batch(
        rows=Rows(**{name: tensors[name] for name in ROW_FIELDS}, runs=runs),
        **{name: tensors[name] for name in BATCH_FIELDS},
        most_drafts=max(lists["drafts"]),
        most_proposed=max(lists["propose"]),
    )
