"""Launches the Triton kernels that copy routed rows for a dispatch."""

import torch
from torch import Tensor

from lockstep.collectives.dispatch import RowCopier
from lockstep.model.kernels.gpu.grids import ceil_div
from lockstep.model.kernels.gpu.launcher import Launcher
from lockstep.model.kernels.gpu.triton import dispatch as kernels


class TritonRowCopier(RowCopier):
    """Takes one launch for each way, where torch takes one for each field."""

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def pack(self, packed: Tensor, first_packed: int, fields: list[Tensor], rows: range) -> None:
        if rows:
            (packed, *fields), sizes, tiles = _as_words([packed, *fields])
            arguments = packed, *fields, first_packed, rows.start, *sizes
            self._launch(kernels.pack_rows, (len(rows), tiles), *arguments)

    def unpack(self, fields: list[Tensor], packed: Tensor, own: list[Tensor], group: int) -> None:
        num_groups, packed_rows, _ = packed.shape
        tensors, sizes, tiles = _as_words([*fields, packed, *own])
        grid = len(own[0]), tiles, num_groups
        self._launch(kernels.unpack_rows, grid, *tensors, packed_rows, group, *sizes)


def _as_words(tensors: list[Tensor]) -> tuple[list[Tensor], tuple[int, ...], int]:
    """View tensors that end with a row's four fields. Return also their sizes, and the tiles."""
    word = torch.int16 if tensors[-4].shape[1] % 4 else torch.int32
    tensors = [each.view(word) for each in tensors]
    hidden, routing, _, position = (each.shape[1] for each in tensors[-4:])
    return tensors, (hidden, routing, position), ceil_div(max(hidden, routing), kernels.TILE_WORDS)
