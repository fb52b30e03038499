"""Sizes a launch of either attention kernel. triton/work_list.py says how they share work."""

import torch
from torch import Tensor

from lockstep.model.kernels.gpu.grids import dot_size
from lockstep.model.kernels.gpu.launcher import Launcher
from lockstep.model.kernels.gpu.triton import softmax, work_list
from lockstep.model.kernels.types import SPLIT_ROWS

LISTED_UNITS = int(work_list.LISTED_UNITS)
# Attention takes so many registers that a multiprocessor holds about this many of its warps.
RESIDENT_WARPS = 8


def plan_splits(
    launch: Launcher, num_rows: int, num_segments: int, heads: int, dim: int, warps_per_unit: int
) -> tuple[Tensor, int]:
    """Return the slots for partial results, and the number of workers, which fill the GPU once."""
    slots = min(num_rows, SPLIT_ROWS) * num_segments if num_segments > 1 else 1
    shape = slots, heads, dot_size(dim) + int(softmax.PARTIAL_EXTRA)
    workers = max(launch.card.multiprocessors * RESIDENT_WARPS // warps_per_unit, 2)
    return torch.empty(shape, dtype=torch.float32, device=launch.device), min(workers, slots)
