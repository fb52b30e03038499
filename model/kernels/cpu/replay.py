"""A stack's native calls for a small step, noted once and then repeated without their Python.

Each kernel streams megabytes through the caches, so the Python between two of them runs cold.
For a model with small layers that is a tenth of a step.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from model.batch import Rows

MOST_ROWS = 32
MOST_TAPES = 64

Call = tuple[Callable[..., Any], tuple[Any, ...]]
Work = Callable[[Tensor, Rows], Tensor]


class Tapes:
    """Calls hold addresses, so the inputs are first copied to places that stay put."""

    def __init__(self) -> None:
        self.noting: list[Call] | None = None
        self._tapes: dict[object, tuple[list[Call], Tensor, Tensor]] = {}
        self._stream = torch.empty(0)
        self._fields = torch.empty(0, dtype=torch.int32)

    def run(self, owner: object, work: Work, stream: Tensor, rows: Rows) -> Tensor:
        fields = (rows.tokens, rows.positions, rows.slots, rows.tables, rows.last_seen)
        flat = torch.cat([*fields, rows.spans.flatten(), rows.blocks])
        if len(flat) > len(self._fields) or stream.numel() > len(self._stream):
            self._tapes.clear()
            self._fields = flat.new_empty(2 * len(flat) + len(self._fields))
            self._stream = stream.new_empty(MOST_ROWS * stream.shape[1])
        self._fields[: len(flat)] = flat

        key = id(owner), len(stream), len(rows.spans)
        if key in self._tapes:
            calls, own, hidden = self._tapes[key]
            own.copy_(stream)
            for function, arguments in calls:
                function(*arguments)
        else:
            if len(self._tapes) == MOST_TAPES:
                del self._tapes[next(iter(self._tapes))]
            own = self._stream[: stream.numel()].view_as(stream).copy_(stream)
            self.noting = calls = []
            try:
                hidden = work(own, self._in_place(rows))
            finally:
                self.noting = None
            self._tapes[key] = calls, own, hidden
        stream.copy_(own)
        return hidden

    def _in_place(self, rows: Rows) -> Rows:
        names = ("tokens", "positions", "slots", "tables", "horizons", "spans", "blocks")
        sizes = [len(rows.tokens)] * 5 + [rows.spans.numel()]
        parts = self._fields.split([*sizes, len(self._fields) - sum(sizes)])
        placed: dict[str, Any] = dict(zip(names, parts, strict=True))
        return replace(rows, **placed | {"spans": placed["spans"].view(-1, 2)})
