"""Records the kernel calls of a small step once, and then replays them, as a CUDA graph does.

Each kernel streams megabytes through the processor's caches, so the Python between two kernels
always runs cold. For a model with small layers that Python is a tenth of a step.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata
from lockstep.model.kernels.interface import Forward

MAX_ROWS = 32
MAX_RECORDINGS = 64
# The fields of `AttentionMetadata` that have one value for each row and that the kernels read.
ROW_FIELDS = ("tokens", "positions", "slot_mapping", "block_table_offsets")

Call = tuple[Callable[..., Any], tuple[Any, ...]]


class Recording(NamedTuple):
    calls: list[Call]
    residual: Tensor  # What the calls read and update.
    hidden: Tensor  # Where they leave their result.


class CallReplay:
    """A recorded call holds addresses, so a step's inputs are copied to buffers that never move."""

    def __init__(self) -> None:
        self.calls: list[Call] | None = None  # While it records, the calls so far.
        self.recordings: dict[object, Recording] = {}
        self._residual = torch.empty(0)
        # The row fields, `visible_until`, and a query tile's two values for each row at most.
        self._fields = torch.empty((len(ROW_FIELDS) + 3) * MAX_ROWS, dtype=torch.int32)

    def run(
        self, owner: object, forward: Forward, residual: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        """Give what `forward(residual, metadata)` gives, by replay if this shape has run before."""
        if residual.numel() > len(self._residual):
            self.recordings.clear()
            self._residual = residual.new_empty(MAX_ROWS * residual.shape[1])
        fields = [getattr(metadata, name) for name in ROW_FIELDS]
        flat = torch.cat([*fields, metadata.last_visible, metadata.query_tiles.flatten()])
        self._fields[: len(flat)] = flat

        key = id(owner), len(residual), len(metadata.query_tiles), metadata.block_tables.data_ptr()
        if recording := self.recordings.get(key):
            recording.residual.copy_(residual)
            for function, arguments in recording.calls:
                function(*arguments)
        else:
            if len(self.recordings) == MAX_RECORDINGS:
                del self.recordings[next(iter(self.recordings))]
            recording = self.recordings[key] = self._record(forward, residual, metadata)
        residual.copy_(recording.residual)
        return recording.hidden

    def _record(self, forward: Forward, residual: Tensor, metadata: AttentionMetadata) -> Recording:
        fixed_residual = self._residual[: residual.numel()].view_as(residual).copy_(residual)
        names = (*ROW_FIELDS, "visible_until")
        sizes = [len(residual)] * len(names) + [metadata.query_tiles.numel()]
        *by_row, query_tiles = self._fields[: sum(sizes)].split(sizes)
        fields: dict[str, Any] = dict(zip(names, by_row, strict=True))
        fixed_metadata = replace(metadata, **fields, query_tiles=query_tiles.view(-1, 2))
        calls: list[Call] = []
        self.calls = calls
        try:
            return Recording(calls, fixed_residual, forward(fixed_residual, fixed_metadata))
        finally:
            self.calls = None
