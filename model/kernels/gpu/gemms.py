"""Launches the Triton GEMMs: of one weight, and of a layer's experts."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.collectives.dispatch import GRID
from lockstep.model.kernels.gpu.gemm_shapes import (
    LARGE_BATCH_SHAPE,
    SMALL_TILE_ROWS,
    GemmShape,
    Multiprocessors,
    small_batch_shape,
)
from lockstep.model.kernels.gpu.grids import ceil_div, next_power_of_2
from lockstep.model.kernels.gpu.triton import experts as expert_kernels
from lockstep.model.kernels.gpu.triton import gemm
from lockstep.model.kernels.types import (
    Activation,
    Experts,
    PackedWeight,
)


def _activation_arguments(activation: Activation | None) -> tuple[object, ...]:
    """Return the GEMM kernels' arguments from SWIGLU to SQUARED_RELU."""
    if not activation or not activation.gated:
        return False, None, 1.0, 0.0, activation is not None
    limit = None if math.isinf(activation.limit) else activation.limit
    return True, limit, activation.alpha, activation.up_offset, False


def _column_tiles(weight: PackedWeight) -> int:
    gated = weight.activation and weight.activation.gated
    return ceil_div(weight.out_features * (2 if gated else 1), gemm.TILE_COLUMNS)


class TritonGemms:
    """The GEMMs of `TritonKernels`, whose `launch` it is given."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, launch: Callable[..., None]
    ) -> None:
        self.device = device
        self.dtype = dtype
        self._launch = launch
        self._interpreted = device.type == "cpu"
        self.multiprocessors = Multiprocessors.of(device)
        # A GEMM of up to this many rows takes the small batches' shape. Either shape is right for
        # any number of rows, so tests and benchmarks move the limit to compare them.
        self.small_batch_rows = SMALL_TILE_ROWS
        # Three pipeline stages of these tiles fit in 99 KB, the shared memory of the smallest
        # Ampere GPUs.
        self._tile_k = 128 if dtype is torch.bfloat16 else 32

    def _new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def _tile_k_of(self, weight: PackedWeight) -> int:
        return min(self._tile_k, weight.format.group_size or self._tile_k)

    def _shape(self, num_rows: int, weight: PackedWeight, num_matrices: int) -> GemmShape:
        """Choose the shape of a GEMM in which each row reads `num_matrices` of the matrices."""
        if num_rows > self.small_batch_rows:
            return LARGE_BATCH_SHAPE
        programs = _column_tiles(weight) * num_matrices
        step_bytes = self._tile_k_of(weight) * self.dtype.itemsize
        return small_batch_shape(programs, step_bytes, self.multiprocessors)

    def _arguments(self, weight: PackedWeight, shape: GemmShape) -> tuple[object, ...]:
        """Return the last arguments of both GEMM kernels."""
        weight_format, known = weight.format, weight.known
        return (
            weight.bias,
            *((known.answers, known.probe, known.wrong) if known else (None, None, None)),
            weight.out_features,
            weight.in_features,
            *_activation_arguments(weight.activation),
            weight_format.code,
            weight_format.group_inputs(weight.in_features),
            weight.data.shape[-1],
            weight_format.scales_offset(weight.in_features),
            shape.tile_rows,
            self._tile_k_of(weight),
            self._interpreted,
        )

    def multiply(self, out: Tensor, x: Tensor, weight: PackedWeight) -> None:
        """Multiply `x` by `weight` into `out`, which is [rows, matrices, out_features]."""
        num_rows, num_matrices, _ = out.shape
        rows_with_probe = num_rows + bool(weight.known)
        shape = self._shape(rows_with_probe, weight, num_matrices)
        self._launch(
            gemm.gemm,
            (ceil_div(rows_with_probe, shape.tile_rows), _column_tiles(weight), num_matrices),
            out,
            x,
            weight.data,
            num_rows,
            num_matrices,
            out.stride(0) // num_matrices,
            *self._arguments(weight, shape),
            num_stages=shape.num_stages,
        )

    def _sort_choices(self, ids: Tensor, shard: range) -> tuple[Tensor, Tensor]:
        """Return each local expert's choices, and their number."""
        num_rows, top_k = ids.shape
        expert_choices = self._new(len(shard), num_rows, dtype=torch.int32)
        expert_counts = self._new(len(shard), dtype=torch.int32)
        self._launch(
            expert_kernels.sort_choices,
            (len(shard),),
            expert_choices,
            expert_counts,
            ids,
            num_rows,
            shard.start,
            top_k,
        )
        return expert_choices, expert_counts

    def experts(self, x: Tensor, ids: Tensor, routing_weights: Tensor, experts: Experts) -> Tensor:
        num_rows, top_k = ids.shape
        first_expert, num_local_experts = experts.shard.start, len(experts.shard)
        sorted_choices: tuple[Tensor | None, ...] = (None, None)
        programs_per_tile = num_rows * top_k
        if num_rows > int(expert_kernels.UNSORTED_ROWS):
            sorted_choices = self._sort_choices(ids, experts.shard)
            programs_per_tile = min(programs_per_tile, num_local_experts)
        activations = self._new(num_rows * top_k, experts.intermediate_size)
        outputs = self._new(num_rows * top_k, experts.hidden_size, dtype=torch.float32)
        for out, source, weights, choices_per_row in (
            (activations, x, experts.gate_up, top_k),
            (outputs, activations, experts.down, 1),
        ):
            shape = self._shape(num_rows, weights, min(top_k, num_local_experts))
            self._launch(
                expert_kernels.expert_gemm,
                (_column_tiles(weights), programs_per_tile),
                out,
                source,
                weights.data,
                ids,
                *sorted_choices,
                num_rows,
                first_expert,
                num_local_experts,
                next_power_of_2(num_local_experts),
                top_k,
                next_power_of_2(top_k),
                choices_per_row,
                *self._arguments(weights, shape),
                num_stages=shape.num_stages,
            )
        total = self._new(num_rows, experts.hidden_size, dtype=torch.float64)
        self._launch(
            expert_kernels.sum_experts,
            (num_rows, ceil_div(experts.hidden_size, expert_kernels.COMBINE_COLUMNS)),
            total,
            outputs,
            ids,
            routing_weights,
            first_expert,
            num_local_experts,
            experts.hidden_size,
            top_k,
            next_power_of_2(top_k),
            GRID,
        )
        return total
