"""Chooses the shape in which a GEMM is launched. No shape changes the order of a sum."""

from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import NamedTuple

import structlog
import torch
from torch import Tensor

from lockstep.model.kernels.gpu.card import Card
from lockstep.model.kernels.gpu.grids import ceil_div
from lockstep.model.quantization.encodings import E2M1_VALUES
from lockstep.model.quantization.formats import WeightFormat

log = structlog.get_logger()

MIN_STAGES, MAX_STAGES = 2, {16: 8, 64: 4, 128: 3}  # The most, by the rows in a tile.
MAX_TILE_K = 256
# The shared memory that a program needs beside its pipeline, to reduce and transpose its results.
SCRATCH_BYTES = 10 << 10
# A matrix with few outputs is summed in segments, so that a small batch has about this many
# programs. These three fix the order of sums, so they are the same on every card.
WANTED_PROGRAMS, MIN_SEGMENT, MAX_SEGMENTS = 512, 1024, 8


class GemmShape(NamedTuple):
    """The outputs and the rows that one program computes."""

    tile_columns: int
    tile_rows: int
    # Whether programs share the work that a small batch needs: in a plain GEMM each takes one
    # segment, and in the experts' each finds its own rows, which are then not sorted.
    for_few_rows: bool = False

    @property
    def num_warps(self) -> int:
        return self.tile_columns // 16


SMALL, MEDIUM, LARGE = GemmShape(64, 16), GemmShape(64, 64), GemmShape(128, 128)
# A shape that gives other bits than this one on some card is not used there.
REFERENCE = MEDIUM


def for_few_rows(shape: GemmShape) -> GemmShape:
    return shape._replace(for_few_rows=True)


def shape_for(rows: int) -> GemmShape:
    """Return the smallest shape that reads the weights once for that many rows, or the largest."""
    return next((shape for shape in (SMALL, MEDIUM) if rows <= shape.tile_rows), LARGE)


def _tile_k(shape: GemmShape, weight_format: WeightFormat, dtype: torch.dtype) -> int:
    """Return the inputs in one step. The tensor cores add 16 at a time, whatever the step."""
    if dtype is not torch.bfloat16:
        return 32
    if not weight_format.quantized:
        return 64 if shape.tile_rows == LARGE.tile_rows else 128
    is_long = weight_format.values.bits == 4 and shape.tile_rows == SMALL.tile_rows
    tile_k = MAX_TILE_K if is_long else 128
    if weight_format.values is E2M1_VALUES or not weight_format.group_size:
        return tile_k
    # Each group of a step has sums of its own, which Blackwell's tensor memory must hold at once.
    return min(tile_k, weight_format.group_size * 256 // shape.tile_rows)


def whole_steps(inputs: int) -> int:
    return ceil_div(inputs, MAX_TILE_K) * MAX_TILE_K


def segment_length(outputs: int, inputs: int) -> int:
    """Return how many inputs of a matrix are summed on their own."""
    tiles = ceil_div(outputs, SMALL.tile_columns)
    segments = max(min(WANTED_PROGRAMS // tiles, inputs // MIN_SEGMENT, MAX_SEGMENTS), 1)
    return whole_steps(ceil_div(inputs, segments))


@cache
def pipeline(
    shape: GemmShape, weight_format: WeightFormat, dtype: torch.dtype, programs: int, card: Card
) -> tuple[int, int]:
    """Return the inputs in one step of K, and how many steps a program's pipeline holds.

    A small batch has too few programs to hide the latency of memory, so each gets as deep a
    pipeline as shared memory holds. Where there are more `programs` than multiprocessors, two share
    one, so that one loads while the other starts or ends.
    """
    tile_k, free = _tile_k(shape, weight_format, dtype), card.shared_bytes
    if programs > card.multiprocessors and shape.tile_rows < LARGE.tile_rows:
        free //= 2
    column_bytes = tile_k * dtype.itemsize
    if weight_format.quantized:  # Each scale and zero point is loaded as a word, or as two.
        column_bytes = weight_format.value_bytes(tile_k) + 8 * weight_format.num_groups(tile_k)
    stage_bytes = shape.tile_columns * column_bytes + shape.tile_rows * tile_k * dtype.itemsize
    stages = (free - SCRATCH_BYTES) // stage_bytes
    return tile_k, min(max(stages, MIN_STAGES), MAX_STAGES[shape.tile_rows])


class ShapeTrials:
    """Runs each kind of GEMM in all its shapes when it is first used, which is at start-up.

    The compiled code has one order of sums, but only the card can show that its instructions round
    alike at every size. The trials also compile each shape, so that no step has to.
    """

    def __init__(self) -> None:
        self._differing: dict[Hashable, set[GemmShape]] = {}

    def allow(
        self,
        shape: GemmShape,
        kind: Hashable,
        shapes: Iterable[GemmShape],
        trial: Callable[[GemmShape], Tensor],
    ) -> GemmShape:
        """Return `shape`, or REFERENCE if the two gave different results in this kind's `trial`."""
        if kind not in self._differing:
            expected = trial(REFERENCE).view(torch.uint8)
            differing = {
                each for each in shapes if (trial(each).view(torch.uint8) != expected).any()
            }
            if differing and not any(self._differing.values()):
                log.warning(
                    "this GPU gives other bits in some GEMM shapes, so those are not used, which "
                    "costs speed",
                    shapes=sorted(f"{each.tile_columns} x {each.tile_rows}" for each in differing),
                )
            self._differing[kind] = differing
        return REFERENCE if shape in self._differing[kind] else shape
