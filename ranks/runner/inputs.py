"""Turns a step's plan into the tensors that the model takes, with one copy to the device."""

from array import array
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from lockstep.model.batch import QUERY_TILE_ROWS, AttentionMetadata, Batch, SequenceRows
from lockstep.ranks.runner import group_inputs, recurrent_inputs
from lockstep.ranks.runner.block_tables import BlockTables
from lockstep.ranks.runner.group_inputs import GroupShape
from lockstep.scheduler.config import StateLayout
from lockstep.scheduler.step_plan import StepPlan

# The fields of `AttentionMetadata`, and then of `Batch`, each with the value that pads it. Padding
# makes masked rows, empty query tiles, and sequences that want no token and no draft.
METADATA_FIELDS = {
    "tokens": 0,
    "positions": -1,
    "slot_mapping": 0,
    "block_table_offsets": 0,
    "query_tiles": 0,
    "sequence_ids": 0,
}
BATCH_FIELDS = {
    "logits_indices": 0,
    "last_known_row": 0,
    "first_logits_index": -1,
    "next_prompt_token": 0,
    "num_drafts": 0,
    "num_to_propose": 0,
    "capacity": 0,
}
PADDING = METADATA_FIELDS | BATCH_FIELDS
# The most values that each field has for one row, or for one sequence.
WIDTHS = dict.fromkeys(PADDING, 1) | {"query_tiles": 2} | recurrent_inputs.WIDTHS
SEQUENCE_FIELDS = (*BATCH_FIELDS.keys() - {"logits_indices"}, *recurrent_inputs.SEQUENCE_FIELDS)
# In int32 values. Triton compiles a kernel again for a tensor that does not start on 16 bytes.
ALIGNMENT = 4


@dataclass
class HostBatch:
    """A batch whose fields are still Python lists."""

    fields: dict[str, list[int]]
    sequences: list[SequenceRows]
    block_tables: Tensor
    block_size: int
    state_layout: StateLayout | None
    # With several attention groups, the fields that cover the whole plan.
    whole_fields: dict[str, np.ndarray] = field(default_factory=dict)

    def pad(self, shape: GroupShape, fixed_size: bool) -> None:
        """Pad the rows, the sequences and the logits to that shape.

        With `fixed_size`, every other field gets the greatest length that it can then have.
        Otherwise it gets only one item, if it has none.
        """
        counts = dict.fromkeys(SEQUENCE_FIELDS, shape.sequences)
        counts["logits_indices"] = shape.logits
        if fixed_size:
            counts["replay_rows"] = shape.replay_rows
        else:
            counts |= dict.fromkeys(("query_tiles", *recurrent_inputs.ROW_FIELDS), 1)
        for name, values in self.fields.items():
            length = WIDTHS[name] * counts.get(name, shape.rows)
            values += [PADDING.get(name, 0)] * (length - len(values))

    def flatten(self) -> Tensor:
        """Return all the fields end to end, as one tensor on the host."""
        flat = array("i")
        for values in self.fields.values():
            flat.fromlist(values + [0] * (-len(values) % ALIGNMENT))
        for column in self.whole_fields.values():
            flat.frombytes(column.astype(np.int32).tobytes())
            flat.fromlist([0] * (-len(column) % ALIGNMENT))
        return torch.frombuffer(flat, dtype=torch.int32)

    def view(self, flat: Tensor, max_drafts: int, max_proposed: int) -> Batch:
        """Return the batch whose fields are views into `flat`, a copy of what `flatten` gave."""
        tensors, offset = {}, 0
        for name, values in (self.fields | self.whole_fields).items():
            tensors[name] = flat.narrow(0, offset, len(values))
            offset += len(values) + -len(values) % ALIGNMENT
        tensors["query_tiles"] = tensors["query_tiles"].view(-1, 2)
        recurrent = rollback = replay_rows = None
        if self.state_layout:
            recurrent, rollback = recurrent_inputs.view_metadata(tensors)
            if max_drafts and not self.state_layout.rollback_states:
                replay_rows = tensors["replay_rows"]
        metadata = AttentionMetadata(
            **{name: tensors[name] for name in METADATA_FIELDS},
            block_tables=self.block_tables,
            sequences=self.sequences,
            recurrent=recurrent,
            replay_rows=replay_rows,
        )
        batch = Batch(
            metadata,
            **{name: tensors[name] for name in BATCH_FIELDS},
            max_drafts=max_drafts,
            max_proposed=max_proposed,
            block_size=self.block_size,
            rollback=rollback if max_drafts else None,
            all_groups=None,
        )
        if self.whole_fields:
            return replace(batch, all_groups=group_inputs.view_all_groups(tensors, batch))
        return batch

    def to_device(self) -> Batch:
        """Copy the batch to the device that holds the block tables."""
        flat = self.flatten().to(self.block_tables.device, non_blocking=True)
        names = "num_drafts", "num_to_propose"
        if whole := self.whole_fields:
            return self.view(flat, *(int(whole[group_inputs.PREFIX + n].max()) for n in names))
        return self.view(flat, *(max(self.fields[name]) for name in names))


def prepare_inputs(
    plan: StepPlan, block_tables: BlockTables, block_size: int, state_layout: StateLayout | None
) -> HostBatch:
    """Bring `block_tables` up to date with the plan, and lay out the plan's rows and sequences."""
    block_tables.update(plan)
    fields: dict[str, list[int]] = {name: [] for name in PADDING}
    sequences = []
    end = 0
    for index, entry in enumerate(plan.entries):
        num_rows, num_logits = entry.num_rows, entry.num_logits
        first, end = end, end + num_rows
        table = block_tables.span(entry.slot)
        sequences.append(SequenceRows(range(first, end), table))

        fields["tokens"] += entry.tokens + entry.drafts
        fields["positions"] += range(entry.start, entry.start + num_rows)
        for write in entry.writes:
            first_slot = write.block * block_size + write.offset
            fields["slot_mapping"] += range(first_slot, first_slot + write.count)
        fields["block_table_offsets"] += [table.start] * num_rows
        for row in range(first, end, QUERY_TILE_ROWS):
            fields["query_tiles"] += row, min(QUERY_TILE_ROWS, end - row)
        fields["sequence_ids"] += [index] * num_rows

        fields["last_known_row"].append(first + len(entry.tokens) - 1)
        fields["first_logits_index"].append(len(fields["logits_indices"]) if num_logits else -1)
        fields["logits_indices"] += range(end - num_logits, end)
        fields["next_prompt_token"].append(entry.next_prompt_token or 0)
        fields["num_drafts"].append(len(entry.drafts))
        fields["num_to_propose"].append(entry.num_to_propose)
        fields["capacity"].append(len(table) * block_size)
    if state_layout:
        fields |= recurrent_inputs.prepare_fields(plan, state_layout)
    return HostBatch(fields, sequences, block_tables.tensor, block_size, state_layout)
