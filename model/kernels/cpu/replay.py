"""Records the kernel calls of a small step once, and then replays them, as a CUDA graph does.

Each kernel streams megabytes through the processor's caches, so the Python between two kernels
always runs cold. For a model with small layers that Python is a tenth of a step.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, replace
from functools import partial
from itertools import groupby
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata, RecurrentMetadata
from lockstep.model.kernels.interface import Forward

MAX_ROWS = 32
MAX_RECORDINGS = 64

Call = tuple[Callable[..., Any], tuple[Any, ...]]
Metadata = TypeVar("Metadata", AttentionMetadata, RecurrentMetadata)
# The block tables never move.
MOVING = {
    kind: [each.name for each in fields(kind) if each.name != "block_tables"]
    for kind in (AttentionMetadata, RecurrentMetadata)
}


class Recording(NamedTuple):
    calls: list[Call]  # A run of kernels is one call.
    inputs: Tensor  # The metadata's tensors, end to end.
    residual: Tensor  # What the calls read and update.
    hidden: Tensor  # Where they leave their result.


class CallReplay:
    """A recorded call holds addresses, so a step's inputs are copied to buffers that never move."""

    def __init__(self, extension: ModuleType) -> None:
        self.calls: list[Call] | None = None  # While it records, the calls so far.
        self.recordings: dict[object, Recording] = {}
        self._extension = extension
        self._residual = torch.empty(0)

    def run(
        self, owner: object, forward: Forward, residual: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        """Give what `forward(residual, metadata)` gives, by replay if this shape has run before."""
        if residual.numel() > self._residual.shape[0]:
            self.recordings.clear()
            self._residual = residual.new_empty(MAX_ROWS * residual.shape[1])
        inputs = [each.ravel() if each.ndim > 1 else each for each in _tensors(metadata)]
        key = id(owner), metadata.block_tables.data_ptr(), *(each.shape[0] for each in inputs)
        if recording := self.recordings.get(key):
            torch.cat(inputs, out=recording.inputs)
            recording.residual.copy_(residual)
            _make(recording.calls)
        else:
            if len(self.recordings) == MAX_RECORDINGS:
                del self.recordings[next(iter(self.recordings))]
            recording = self.recordings[key] = self._record(forward, residual, metadata, inputs)
        residual.copy_(recording.residual)
        return recording.hidden

    def _record(
        self, forward: Forward, residual: Tensor, metadata: AttentionMetadata, inputs: list[Tensor]
    ) -> Recording:
        fixed_residual = self._residual[: residual.numel()].view_as(residual).copy_(residual)
        fixed = torch.cat(inputs)
        metadata = _with_tensors(metadata, iter(fixed.split([len(each) for each in inputs])))
        calls: list[Call] = []
        self.calls = calls
        try:
            hidden = forward(fixed_residual, metadata)
        finally:
            self.calls = None
        return Recording(list(self._bound(calls)), fixed, fixed_residual, hidden)

    def _bound(self, calls: list[Call]) -> Iterator[Call]:
        extension = self._extension
        for are_kernels, run in groupby(calls, lambda c: getattr(c[0], "__self__", 0) is extension):
            if are_kernels:
                yield extension.run_program, (extension.bind(partial(_make, run)),)
            else:
                yield from run


def _make(calls: Iterable[Call]) -> None:
    for function, arguments in calls:
        function(*arguments)


def _tensors(metadata: Metadata) -> Iterator[Tensor]:
    for name in MOVING[type(metadata)]:
        if isinstance(value := getattr(metadata, name), Tensor):
            yield value
        elif isinstance(value, RecurrentMetadata):
            yield from _tensors(value)


def _with_tensors(metadata: Metadata, tensors: Iterator[Tensor]) -> Metadata:
    """Return a copy that has these in place of `_tensors(metadata)`."""
    changes: dict[str, Any] = {}
    for name in MOVING[type(metadata)]:
        if isinstance(value := getattr(metadata, name), Tensor):
            changes[name] = next(tensors).view_as(value)
        elif isinstance(value, RecurrentMetadata):
            changes[name] = _with_tensors(value, tensors)
    return replace(metadata, **changes)
