"""Turns a plan into the tensors that the model takes, with one copy to the device."""

from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from model.batch import QUERY_TILE_ROWS, AttentionMetadata, Batch, SequenceRows
from ranks.runner import recurrent_inputs
from scheduler.config import StateLayout
from scheduler.step_plan import StepPlan

# What padding holds: masked rows, empty spans, and sequences that want nothing.
PADDING = {
    "tokens": 0,
    "positions": -1,
    "slot_mapping": 0,
    "block_table_offsets": 0,
    "query_tiles": 0,
    "sequence_ids": 0,
    "logits_indices": 0,
    "last_known_row": 0,
    "first_logits_index": -1,
    "next_prompt_token": 0,
    "num_drafts": 0,
    "num_to_propose": 0,
    "capacity": 0,
}
WIDTHS = dict.fromkeys(PADDING, 1) | {"query_tiles": 2} | recurrent_inputs.FIELDS
ROW_FIELDS = (
    "tokens",
    "positions",
    "slot_mapping",
    "block_table_offsets",
    "sequence_ids",
    "query_tiles",
    "block_tables",
)
SEQUENCE_FIELDS = (
    "last_known_row",
    "first_logits_index",
    "next_prompt_token",
    "num_drafts",
    "num_to_propose",
    "capacity",
    "walks",
    "sources",
    "counts",
    "undo_walks",
    "undo_sources",
)
# Triton compiles a kernel again for a tensor that does not start on 16 bytes.
ALIGNMENT = 4


@dataclass
class HostBatch:
    """A batch's fields, still on the host."""

    lists: dict[str, list[int]]
    blocks: list[int]  # They come last, so that their length moves nothing else.
    runs: list[SequenceRows]
    block_size: int
    states: StateLayout | None

    def pad(self, size: int, slots: int, most_drafts: int) -> None:
        """To `size` rows and spans, and as many sequences and picks as such a step can have."""
        counts = dict.fromkeys(SEQUENCE_FIELDS, slots)
        counts |= {"logits_indices": slots * (most_drafts + 1), "replayed": slots * most_drafts}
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
        tensors |= {"query_tiles": tensors["query_tiles"].view(-1, 2), "block_tables": flat[at:]}
        scan = undo = replayed = None
        if self.states:
            scan, undo = recurrent_inputs.view_scans(tensors)
            if most_drafts and not self.states.rollback_states:
                replayed = tensors["replayed"]
        by_row = {name: tensors[name] for name in ROW_FIELDS}
        return Batch(
            AttentionMetadata(**by_row, sequences=self.runs, recurrent=scan, replay_rows=replayed),
            **{name: tensors[name] for name in PADDING if name not in by_row},
            max_drafts=most_drafts,
            max_proposed=most_proposed,
            block_size=self.block_size,
            rollback=undo if most_drafts else None,
        )


def prepare_inputs(plan: StepPlan, block_size: int, states: StateLayout | None) -> HostBatch:
    lists: dict[str, list[int]] = {name: [] for name in PADDING}
    blocks: list[int] = []
    runs = []
    for index, entry in enumerate(plan.entries):
        first, count, table = len(lists["tokens"]), entry.num_rows, len(blocks)
        end = first + count
        runs.append(SequenceRows(range(first, end), range(table, table + len(entry.blocks))))
        lists["tokens"] += entry.tokens + entry.drafts
        lists["positions"] += range(entry.start, entry.start + count)
        for write in entry.writes:
            slot = write.block * block_size + write.offset
            lists["slot_mapping"] += range(slot, slot + write.count)
        lists["block_table_offsets"] += [table] * count
        for row in range(first, end, QUERY_TILE_ROWS):
            lists["query_tiles"] += row, min(QUERY_TILE_ROWS, end - row)
        blocks += entry.blocks
        lists["sequence_ids"] += [index] * count
        lists["last_known_row"].append(first + len(entry.tokens) - 1)
        lists["first_logits_index"].append(len(lists["logits_indices"]) if entry.num_logits else -1)
        lists["logits_indices"] += range(end - entry.num_logits, end)
        lists["next_prompt_token"].append(entry.next_prompt_token or 0)
        lists["num_drafts"].append(len(entry.drafts))
        lists["num_to_propose"].append(entry.num_to_propose)
        lists["capacity"].append(len(entry.blocks) * block_size)
    if states:
        lists |= recurrent_inputs.lay_out_scans(plan, states)
    return HostBatch(lists, blocks, runs, block_size, states)


def prepare_batch(
    plan: StepPlan, block_size: int, device: torch.device, states: StateLayout | None = None
) -> Batch:
    staged = prepare_inputs(plan, block_size, states)
    most = (max(staged.lists[name]) for name in ("num_drafts", "num_to_propose"))
    return staged.view(staged.flat().to(device, non_blocking=True), *most)
