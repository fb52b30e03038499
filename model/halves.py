"""Runs a step's rows as two halves that take turns, so that each computes while the other's travel.

The cut may go through a sequence. The first half is never behind the second, so that is the same as
a prompt in two chunks, and gives the same bits.
"""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata

T = TypeVar("T")
# Work that gives way after it has begun a collective, and needs the result when it goes on.
Turns = Generator[None, None, T]
ROW_FIELDS = ("tokens", "positions", "slot_mapping", "block_table_offsets", "sequence_ids")


def run_alone(work: Turns[T]) -> T:
    return take_turns([work], lambda index: None)[0]


def take_turns(works: list[Turns[T]], before_turn: Callable[[int], None]) -> list[T]:
    """Let each go on in turn until all have ended, and return their results."""
    results: dict[int, T] = {}
    while len(results) < len(works):
        for index, work in enumerate(works):
            if index not in results:
                before_turn(index)
                try:
                    next(work)
                except StopIteration as ended:
                    results[index] = ended.value
    return [results[index] for index in range(len(works))]


def halves_of(num_rows: int) -> tuple[slice, slice]:
    return slice(0, num_rows // 2), slice(num_rows // 2, num_rows)


def half_of(metadata: AttentionMetadata, rows: slice) -> AttentionMetadata:
    """Return the metadata of that half's rows. Query tiles and sequences outside it are empty."""
    assert not metadata.recurrent and metadata.visible_until is None
    # Triton compiles a kernel again for a tensor that does not start on 16 bytes, hence the copies.
    fields = {name: getattr(metadata, name)[rows].clone() for name in ROW_FIELDS}
    firsts, counts = metadata.query_tiles.unbind(1)
    firsts, ends = (each.clamp(rows.start, rows.stop) for each in (firsts, firsts + counts))
    tiles = torch.stack([firsts - rows.start, ends - firsts], 1)
    starts, stops = metadata.sequences[:, :2].cumsum(1).clip(rows.start, rows.stop).T
    sequences = np.column_stack([starts - rows.start, stops - starts, metadata.sequences[:, 2:]])
    fields |= {"query_tiles": tiles, "sequences": sequences}
    return replace(metadata, **fields, is_half=True, first_row=rows.start)


def rejoin(table: Tensor, num_groups: int, num_rows: int) -> None:
    """Reorder a table's rows, from all groups' first halves and then their second, to by group."""
    table = table[: num_groups * num_rows]
    halves = table.tensor_split([num_groups * halves_of(num_rows)[1].start])
    by_group = [each.unflatten(0, (num_groups, -1)) for each in halves]
    table.copy_(torch.cat(by_group, 1).flatten(0, 1))
