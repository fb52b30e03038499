"""A stack's native calls for a small step, noted once and then repeated without their Python.

Each kernel streams megabytes through the caches, so the Python between two of them runs cold.
For a model with small layers that is a tenth of a step.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from model.batch import AttentionMetadata
from model.kernels.interface import Forward

MAX_ROWS = 32
MAX_TAPES = 64

Call = tuple[Callable[..., Any], tuple[Any, ...]]


class CallReplay:
    """Calls hold addresses, so the inputs are first copied to places that stay put."""

    def __init__(self) -> None:
        self.noting: list[Call] | None = None
        self._tapes: dict[object, tuple[list[Call], Tensor, Tensor]] = {}
        self._residual = torch.empty(0)
        self._fields = torch.empty(0, dtype=torch.int32)

    def run(
        self, owner: object, forward: Forward, residual: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        fields = (
            metadata.tokens,
            metadata.positions,
            metadata.slot_mapping,
            metadata.block_table_offsets,
            metadata.last_visible,
        )
        flat = torch.cat([*fields, metadata.query_tiles.flatten(), metadata.block_tables])
        if len(flat) > len(self._fields) or residual.numel() > len(self._residual):
            self._tapes.clear()
            self._fields = flat.new_empty(2 * len(flat) + len(self._fields))
            self._residual = residual.new_empty(MAX_ROWS * residual.shape[1])
        self._fields[: len(flat)] = flat

        key = id(owner), len(residual), len(metadata.query_tiles)
        if key in self._tapes:
            calls, own, hidden = self._tapes[key]
            own.copy_(residual)
            for function, arguments in calls:
                function(*arguments)
        else:
            if len(self._tapes) == MAX_TAPES:
                del self._tapes[next(iter(self._tapes))]
            own = self._residual[: residual.numel()].view_as(residual).copy_(residual)
            self.noting = calls = []
            try:
                hidden = forward(own, self._in_place(metadata))
            finally:
                self.noting = None
            self._tapes[key] = calls, own, hidden
        residual.copy_(own)
        return hidden

    def _in_place(self, metadata: AttentionMetadata) -> AttentionMetadata:
        names = (
            "tokens",
            "positions",
            "slot_mapping",
            "block_table_offsets",
            "visible_until",
            "query_tiles",
            "block_tables",
        )
        sizes = [len(metadata.tokens)] * 5 + [metadata.query_tiles.numel()]
        parts = self._fields.split([*sizes, len(self._fields) - sum(sizes)])
        placed: dict[str, Any] = dict(zip(names, parts, strict=True))
        return replace(metadata, **placed | {"query_tiles": placed["query_tiles"].view(-1, 2)})
