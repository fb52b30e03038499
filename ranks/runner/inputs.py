"""Lays out a step's rows as the tensors that the model takes, with one copy to the device.

With several attention groups every group is padded to one shape, and the fields that sampling and
verdicts read are laid out a second time, for all groups. `AllGroups` describes those.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.model.batch import QUERY_TILE_ROWS, AllGroups, AttentionMetadata, Batch, Patch
from lockstep.ranks.runner import recurrent_inputs
from lockstep.ranks.runner.block_tables import BlockTables
from lockstep.ranks.runner.slot_table import NONE, Rows
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.step_plan import Entries, StepPlan, offsets, ranges, table

ALL = "all_"  # Begins the names of the fields for all groups.
ROW_FIELDS = ("tokens", "positions", "sequence_ids")
CACHE_FIELDS = ("slot_mapping", "block_table_offsets", "query_tiles")
VERDICT_FIELDS = (
    "logits_indices", "last_known_row", "first_logits_index", "next_prompt_token", "num_drafts",
    "num_to_propose",
)  # fmt: skip
PLACES = ("logits_places", "sequence_places", "own_sequences")
# In int32 values. Triton compiles a kernel again for a tensor that does not start on 16 bytes.
ALIGNMENT = 4


class GroupShape(NamedTuple):
    """What every group is padded to. It follows from the plan, and sets all collectives' sizes."""

    rows: int
    sequences: int
    logits: int
    replay_rows: int | None = None  # If set, every field has the greatest length that it can have.

    @classmethod
    def of(cls, plan: StepPlan, num_groups: int) -> "GroupShape":
        """Return the smallest shape that holds each group."""
        if num_groups == 1:
            return cls(plan.first_rows.item(-1), plan.num_entries, plan.first_logits.item(-1))
        bounds = plan.groups.searchsorted(np.arange(num_groups + 1))
        firsts = plan.first_rows[bounds], bounds, plan.first_logits[bounds]
        return cls(*np.diff(firsts).max(1).tolist())


class InFlight(NamedTuple):
    """The results of the step in flight, which are still on the device."""

    results: Tensor
    first: int  # Where its first verdict is. Each is accepted, next token, position and drafts.
    width: int


class Field(NamedTuple):
    values: Any
    length: int
    # Padding makes masked rows, empty query tiles, and sequences that want no token and no draft.
    padding: int = 0


@dataclass
class HostBatch:
    """A batch whose fields stand end to end in one array."""

    flat: Tensor
    spans: dict[str, tuple[int, int]]  # Where each field starts, and its length.
    sequences: np.ndarray
    block_tables: Tensor
    config: SchedulerConfig

    def view(self, flat: Tensor, max_drafts: int, max_proposed: int) -> Batch:
        """Return the batch whose fields are views into `flat`, a copy of this one's."""
        tensors = {name: flat.narrow(0, *span) for name, span in self.spans.items()}
        tensors["query_tiles"] = tensors["query_tiles"].view(-1, 2)

        def named(names: tuple[str, ...], prefix: str = "") -> dict[str, Any]:
            return {name: tensors[prefix + name] for name in names}

        recurrent = rollback = replay_rows = None
        if layout := self.config.state_layout:
            recurrent, rollback = recurrent_inputs.view_metadata(tensors)
            if max_drafts and not layout.rollback_states:
                replay_rows = tensors["replay_rows"]
        metadata = AttentionMetadata(
            **named(ROW_FIELDS + CACHE_FIELDS),
            block_tables=self.block_tables,
            sequences=self.sequences,
            recurrent=recurrent,
            replay_rows=replay_rows,
        )
        batch = Batch(
            metadata,
            **named((*VERDICT_FIELDS, "capacity")),
            max_drafts=max_drafts,
            max_proposed=max_proposed,
            block_size=self.config.block_size,
            rollback=rollback if max_drafts else None,
        )
        if self.config.num_groups == 1:
            return batch
        metadata = replace(metadata, **named(ROW_FIELDS, ALL))
        whole = replace(batch, metadata=metadata, **named(VERDICT_FIELDS, ALL))
        return replace(batch, all_groups=AllGroups(whole, **named(PLACES)))

    def patches(self, flat: Tensor) -> Tensor | None:
        """Return those that `flat` needs, for `Kernels.patch_inputs`."""
        span = self.spans.get("patches")
        return flat.narrow(0, *span).view(len(Patch), -1) if span else None


class Layout:
    """Where a step's rows lie. Every rank does this for all groups, so it works on columns."""

    def __init__(
        self,
        rows: Rows,
        shape: GroupShape,
        config: SchedulerConfig,
        group: int,
        tables: BlockTables,
    ) -> None:
        """This also brings the block `tables` up to date with the plan."""
        self._rows, self._shape, self._config, self._tables = rows, shape, config, tables
        plan = self._plan = rows.plan
        tables.update(plan)
        self._own = plan.entries_of(group)
        self._own_entries = slice(self._own.start, self._own.stop)
        self._own_rows = slice(*map(plan.first_rows.item, (self._own.start, self._own.stop)))
        # For each row: its entry, its place in that entry, and its position.
        self._entry = np.arange(plan.num_entries).repeat(plan.entries.num_rows)
        self._depth = np.arange(len(self._entry)) - plan.first_rows[self._entry]
        self._positions = rows.start[self._entry] + self._depth
        # A draft may be INVALID, or may have been damaged on its way to the host.
        self._tokens = np.minimum(np.maximum(rows.tokens, 0), config.vocab_size - 1)
        self._table_offsets = tables.offsets(plan.entries.slot[self._own_entries])

    def host_batch(self, in_flight: InFlight | None = None) -> HostBatch:
        plan, own = self._plan, self._own_entries
        entries = Entries(*(column[own] for column in plan.entries))
        firsts = plan.first_rows[own] - self._own_rows.start
        fields = self._own_fields(entries, firsts)
        if self._config.num_groups > 1:
            fields |= self._fields_of_all_groups()
        spans, end = {}, 0
        for name, (_, length, _) in fields.items():
            spans[name] = end, length
            end += length + -length % ALIGNMENT
        if in_flight and (patches := self._patches(fields, spans, in_flight)).size:
            fields["patches"], spans["patches"] = Field(patches, len(patches)), (end, len(patches))
            end += len(patches)
        flat = np.zeros(end, np.int32)
        for (values, _, padding), (at, length) in zip(fields.values(), spans.values(), strict=True):
            flat[at : at + len(values)] = values
            if padding and len(values) < length:
                flat[at + len(values) : at + length] = padding
        num_blocks = entries.capacity // self._config.block_size
        sequences = np.array([firsts, entries.num_rows, self._table_offsets, num_blocks]).T
        return HostBatch(
            torch.from_numpy(flat), spans, sequences, self._tables.tensor, self._config
        )

    @cached_property
    def _padded_rows(self) -> np.ndarray:
        """Each row's index among the rows of all groups, with their padding."""
        firsts = self._plan.padded(self._plan.first_rows, self._shape.rows)
        return np.asarray(firsts[self._entry] + self._depth)

    def _own_fields(self, entries: Entries, firsts: np.ndarray) -> dict[str, Field]:
        shape, own, size = self._shape, self._own_rows, self._config.block_size
        positions, ids = self._positions[own], self._entry[own] - self._own.start
        tables = self._table_offsets[ids]
        blocks = self._tables.on_host.take(tables + positions // size, mode="clip")
        tile_rows = (self._depth[own] % QUERY_TILE_ROWS == 0).nonzero()[0]
        tiles = np.empty((len(tile_rows), 2), np.int32)
        rows_left = (firsts + entries.num_rows)[ids[tile_rows]] - tile_rows
        tiles[:, 0], tiles[:, 1] = tile_rows, np.minimum(rows_left, QUERY_TILE_ROWS)
        is_fixed = shape.replay_rows is not None
        fields = {
            "tokens": Field(self._tokens[own], shape.rows),
            "positions": Field(positions, shape.rows, -1),
            "sequence_ids": Field(ids, shape.rows),
            "slot_mapping": Field(blocks * size + positions % size, shape.rows),
            "block_table_offsets": Field(tables, shape.rows),
            "query_tiles": Field(tiles.ravel(), 2 * (shape.rows if is_fixed else len(tiles) or 1)),
            "capacity": Field(entries.capacity, shape.sequences),
            **_verdict_fields(entries, firsts, shape.sequences, shape.logits),
        }
        if layout := self._config.state_layout:
            starts = self._rows.start[self._own_entries]
            found = recurrent_inputs.prepare_fields(self._plan, entries, firsts, starts, layout)
            for name, values in found.items():
                count = shape.rows if is_fixed else 1
                if name in recurrent_inputs.SEQUENCE_FIELDS:
                    count = shape.sequences
                elif name == "replay_rows" and shape.replay_rows is not None:
                    count = shape.replay_rows
                length = recurrent_inputs.WIDTHS[name] * count
                fields[name] = Field(values, max(length, len(values)))
        return fields

    def _fields_of_all_groups(self) -> dict[str, Field]:
        plan, shape, num_groups = self._plan, self._shape, self._config.num_groups
        count, is_fixed = plan.num_entries, shape.replay_rows is not None
        firsts = plan.padded(plan.first_rows, shape.rows)
        by_row, at = np.zeros((3, num_groups * shape.rows), np.int32), self._padded_rows
        by_row[1] = -1
        by_row[0][at], by_row[1][at], by_row[2][at] = self._tokens, self._positions, self._entry
        # There is always a sequence of padding, for a group's own padding to take its verdict from.
        sequences = 1 + (num_groups * shape.sequences if is_fixed else count)
        logits = num_groups * shape.logits if is_fixed else plan.first_logits.item(-1)
        fields = _verdict_fields(plan.entries, firsts, sequences, logits)
        fields |= {
            name: Field(each, len(each)) for name, each in zip(ROW_FIELDS, by_row, strict=True)
        }
        places = ranges(plan.padded(plan.first_logits, shape.logits), plan.entries.num_logits)
        # Padding repeats a real row, since a masked one may hold anything.
        group, indexes = plan.groups.item(0) if count else 0, fields["logits_indices"].values
        padding = (
            (indexes[0], places[0]) if len(places) else (group * shape.rows, group * shape.logits)
        )
        fields["logits_indices"] = Field(indexes, logits, padding[0])
        return {ALL + name: field for name, field in fields.items()} | {
            "logits_places": Field(places, logits, padding[1]),
            "sequence_places": Field(plan.padded(np.arange(count + 1), shape.sequences), sequences),
            "own_sequences": Field(self._own, shape.sequences, count),
        }

    def _patches(
        self, fields: dict[str, Field], spans: dict[str, tuple[int, int]], in_flight: InFlight
    ) -> np.ndarray:
        """List the values that only the device knows yet: tokens, drafts, and what they move.

        An entry's first row takes the verdict's next token, and its other rows the drafts.
        """
        rows, plan, depth, own = self._rows, self._plan, self._depth, self._own_rows
        verdicts = in_flight.first + rows.source * in_flight.width
        verdict, slack = verdicts[self._entry], rows.slack[self._entry]
        has_token = (rows.source != NONE)[self._entry] & ((depth == 0) | (not plan.lookup_drafts))
        tokens = verdict + np.where(depth, 2 + depth, 1), 0, self._config.vocab_size - 1
        moved, moves = (verdict, self._positions, slack), slack > 0
        parts: list[np.ndarray] = []

        def add(name: str, at: Any, chosen: np.ndarray, *columns: Any) -> None:
            if count := np.count_nonzero(chosen):
                values = table(spans[name][0] + at, *columns, NONE)[: len(Patch)]
                parts.append(values if count == len(chosen) else values.compress(chosen, 1))

        at, own_moved = np.arange(own.stop - own.start), [each[own] for each in moved]
        add("tokens", at, has_token[own], tokens[0][own], *tokens[1:])
        add("positions", at, moves[own], *own_moved)
        add("slot_mapping", at, moves[own], *own_moved, fields["block_table_offsets"].values)
        if self._config.num_groups > 1:
            add(ALL + "tokens", self._padded_rows, has_token, *tokens)
            add(ALL + "positions", self._padded_rows, moves, *moved)
        for name in recurrent_inputs.POSITION_FIELDS if self._config.state_layout else ():
            slacks, at = rows.slack[self._own_entries], 4 * np.arange(len(self._own)) + 3
            positions = fields[name].values[3::4]
            add(name, at, slacks > 0, verdicts[self._own_entries], positions, slacks)
        return np.concatenate(parts, 1).ravel() if parts else np.zeros(0)


def most_patches(shape: GroupShape, num_groups: int) -> int:
    """Return the most values that the patches of a step of that shape take."""
    return len(Patch) * (shape.rows * (3 + 2 * num_groups) + 2 * shape.sequences)


def _verdict_fields(
    entries: Entries, firsts: np.ndarray, sequences: int, logits: int
) -> dict[str, Field]:
    last_known, num_logits = firsts + entries.num_tokens - 1, entries.num_logits
    first_logits = np.where(num_logits, offsets(num_logits)[:-1], -1)
    return {
        "logits_indices": Field(ranges(last_known, num_logits), logits),
        "last_known_row": Field(last_known, sequences),
        "first_logits_index": Field(first_logits, sequences, -1),
        "next_prompt_token": Field(np.maximum(entries.next_prompt_token, 0), sequences),
        "num_drafts": Field(entries.num_drafts, sequences),
        "num_to_propose": Field(entries.num_to_propose, sequences),
    }
