"""Chooses the shape in which a GEMM is launched. No choice here changes the order of a sum."""

from typing import NamedTuple

import torch

from lockstep.model.kernels.types import ANSWER_TILE

SMALL_TILE_ROWS = 16
MIN_STAGES = 3
MAX_STAGES = 8
# The shared memory that a program needs beside its pipeline, to reduce and transpose its results.
SCRATCH_BYTES = 8 << 10


class Multiprocessors(NamedTuple):
    """How many multiprocessors a GPU has, and the shared memory of each."""

    number: int
    shared_bytes: int

    @classmethod
    def of(cls, device: torch.device) -> "Multiprocessors":
        """Describe a GPU. Any other device stands in for an H100."""
        if device.type != "cuda":
            return cls(132, 227 << 10)
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.multi_processor_count, properties.shared_memory_per_multiprocessor)


class GemmShape(NamedTuple):
    """The rows that a program multiplies at once, and the steps of K that its pipeline holds."""

    tile_rows: int
    num_stages: int


LARGE_BATCH_SHAPE = GemmShape(64, MIN_STAGES)


def small_batch_shape(programs: int, step_bytes: int, gpu: Multiprocessors) -> GemmShape:
    """Return the shape that keeps the most weights in flight.

    A small batch has too few programs to hide the latency of memory, so each gets as deep a
    pipeline as shared memory holds. Where there are more programs than multiprocessors, two share
    one, so that one loads while the other starts or ends. `step_bytes` is the size of one row's
    inputs in one step of K.
    """
    sharing = 1 if programs <= gpu.number else 2
    stage_bytes = (ANSWER_TILE + SMALL_TILE_ROWS) * step_bytes
    stages = (gpu.shared_bytes // sharing - SCRATCH_BYTES) // stage_bytes
    return GemmShape(SMALL_TILE_ROWS, min(max(stages, MIN_STAGES), MAX_STAGES))
