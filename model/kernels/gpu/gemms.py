"""Launches the Triton GEMMs: of one weight, and of a layer's experts."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lockstep.model.kernels.gpu import gemm_shapes
from lockstep.model.kernels.gpu.gemm_shapes import LARGE, MEDIUM, SMALL, GemmShape, for_few_rows
from lockstep.model.kernels.gpu.grids import ceil_div, next_power_of_2
from lockstep.model.kernels.gpu.launcher import Launcher, alarm_tensors
from lockstep.model.kernels.gpu.triton import experts as expert_kernels
from lockstep.model.kernels.gpu.triton import gemm
from lockstep.model.kernels.types import (
    ROW_SUMS,
    SPLIT_GEMM_BYTES,
    Activation,
    Alarm,
    Experts,
    PackedWeight,
)
from lockstep.model.quantization.formats import HostWeight

PLAIN_SHAPES = tuple(map(for_few_rows, (SMALL, MEDIUM, LARGE)))
EXPERT_SHAPES = (for_few_rows(SMALL), SMALL, LARGE)
UNSORTED_ROWS = int(expert_kernels.UNSORTED_ROWS)
TRIAL_ROWS = 50
SUMMED_VALUES = 1 << 23  # The most that `sum_outputs` dequantises at once.

# Runs a GEMM in a shape, with these inputs and that weight, and returns its outputs.
Trial = Callable[[GemmShape, Callable[[int], Tensor], PackedWeight], Tensor]


def _activation_arguments(activation: Activation | None) -> tuple[object, ...]:
    """Return the GEMM kernels' arguments from SWIGLU to SQUARED_RELU."""
    if not activation or not activation.gated:
        return False, None, 1.0, 0.0, activation is not None
    limit = None if math.isinf(activation.limit) else activation.limit
    return True, limit, activation.alpha, activation.up_offset, False


def _kind_of(weight: PackedWeight) -> Hashable:
    """Return all that the compiled kernel depends on."""
    sizes = weight.data.shape, weight.in_features, weight.whole_rows
    return sizes, weight.format, weight.activation, weight.bias is None, weight.known is None


def sum_outputs(weight: PackedWeight) -> Tensor:
    """See `Kernels.sum_outputs`."""
    size = weight.in_features
    data = weight.data.view(-1, *weight.data.shape[-2:])
    out = torch.zeros(len(data), size, device=data.device)
    rows = max(SUMMED_VALUES // size // 2, 1) * 2  # Two rows may share their scales.
    count = max(rows // data.shape[1], 1)
    for sums, matrices in zip(out.split(count), data.split(count), strict=True):
        for piece in matrices.split(rows, 1):
            values = HostWeight(piece.flatten(0, 1), size, weight.format).dequantize()
            values = values.view(len(sums), -1, size)
            even, odd = (values[:, first::2].sum(1, dtype=torch.float32) for first in (0, 1))
            sums += even - odd
    return out


class TritonGemms:
    """The GEMMs of `TritonKernels`."""

    def __init__(self, launch: Launcher, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._launch = launch
        self.trials = gemm_shapes.ShapeTrials() if launch.device.type == "cuda" else None
        # Every shape is right for any number of rows, so tests and benchmarks can choose one.
        self.fixed_shape: GemmShape | None = None

    def _new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self._launch.device)

    def multiply(self, out: Tensor, x: Tensor, weight: PackedWeight) -> None:
        """Multiply `x` by `weight` into `out`, which is [rows, matrices, out_features]."""

        def trial(shape: GemmShape, inputs: Callable[[int], Tensor], own: PackedWeight) -> Tensor:
            results = out.new_empty_strided((TRIAL_ROWS, *out.shape[1:]), out.stride())
            self._multiply(results, inputs(TRIAL_ROWS * out.shape[1]), own, shape)
            return results[..., : weight.out_features]

        wanted = for_few_rows(gemm_shapes.shape_for(len(out) + bool(weight.known)))
        shape = self._allow(wanted, (out.dtype, out.stride(0)), weight, PLAIN_SHAPES, trial)
        self._multiply(out, x, weight, shape)

    def _multiply(self, out: Tensor, x: Tensor, weight: PackedWeight, shape: GemmShape) -> None:
        (num_rows, num_matrices, _), columns = out.shape, weight.num_rows
        whole_rows = weight.whole_rows or columns * num_matrices
        segment = gemm_shapes.segment_length(whole_rows, weight.in_features)
        row_tiles = ceil_div(num_rows + bool(weight.known), shape.tile_rows)
        column_tiles = ceil_div(columns, shape.tile_columns)
        num_segments = ceil_div(weight.in_features, segment)
        programs = column_tiles * num_matrices * num_segments
        values = row_tiles * programs * shape.tile_rows * shape.tile_columns
        is_split = shape.for_few_rows and num_segments > 1 and 4 * values <= SPLIT_GEMM_BYTES
        num_splits = num_segments if is_split else 1
        self._launch_gemm(
            gemm.gemm,
            (row_tiles, column_tiles, num_matrices * num_splits),
            (
                out,
                x,
                weight.data,
                self._new(values if is_split else 1, dtype=torch.float32),
                self._launch.counters,
                num_rows,
                num_splits,
                num_matrices,
                out.stride(0) // num_matrices,
                segment,
            ),
            weight,
            shape,
            num_rows * num_matrices,
            programs,
        )

    def experts(self, x: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        """Return the output of each choice of a local expert, as [rows * top_k, hidden size]."""
        (num_rows, top_k), shard = ids.shape, experts.shard

        def trial(
            per_row: int,
            shape: GemmShape,
            inputs: Callable[[int], Tensor],
            own: PackedWeight,
        ) -> Tensor:
            chosen = torch.arange(top_k, dtype=torch.int32, device=ids.device) + shard.start
            chosen = chosen.repeat(TRIAL_ROWS, 1)
            results = self._new(TRIAL_ROWS * top_k, own.out_features).zero_()
            source = inputs(TRIAL_ROWS * top_k // per_row)
            sorted_choices = self._sort_choices(chosen, shard)
            self._multiply_experts(results, source, own, chosen, sorted_choices, experts, shape)
            return results

        # An expert gets about this many rows. A tile has room for half as many again.
        usual_rows = min(num_rows, ceil_div(3 * num_rows * top_k, 2 * experts.num_placed))
        wanted = gemm_shapes.shape_for(usual_rows)
        if wanted == SMALL and num_rows <= UNSORTED_ROWS:
            wanted = for_few_rows(SMALL)
        sorted_choices = None
        for weight, per_row in ((experts.gate_up, top_k), (experts.down, 1)):
            run = partial(trial, per_row)
            shape = self._allow(wanted, (top_k, per_row), weight, EXPERT_SHAPES, run)
            if num_rows > UNSORTED_ROWS:
                shape = shape._replace(for_few_rows=False)
            if not shape.for_few_rows:
                sorted_choices = sorted_choices or self._sort_choices(ids, shard)
            out = self._new(num_rows * top_k, weight.out_features)
            self._multiply_experts(out, x, weight, ids, sorted_choices, experts, shape)
            x = out
        return x

    def _sort_choices(self, ids: Tensor, shard: range) -> tuple[Tensor, Tensor]:
        """Return each local expert's choices, and their number."""
        num_rows, top_k = ids.shape
        choices = self._new(len(shard), num_rows, dtype=torch.int32)
        counts = self._new(len(shard), dtype=torch.int32)
        arguments = choices, counts, ids, num_rows, shard.start, top_k
        self._launch(expert_kernels.sort_choices, (len(shard),), *arguments)
        return choices, counts

    def _multiply_experts(
        self,
        out: Tensor,
        x: Tensor,
        weights: PackedWeight,
        ids: Tensor,
        sorted_choices: tuple[Tensor, Tensor] | None,
        experts: Experts,
        shape: GemmShape,
    ) -> None:
        (num_rows, top_k), num_local = ids.shape, len(experts.shard)
        column_tiles, programs = ceil_div(weights.num_rows, shape.tile_columns), num_local
        if shape.for_few_rows:
            sorted_choices = None
        else:  # One for each row tile that is to be expected. If there are more, they take turns.
            programs += len(out) * num_local // (experts.num_placed * shape.tile_rows)
        self._launch_gemm(
            expert_kernels.expert_gemm,
            (column_tiles, min(programs, len(out))),
            (
                out,
                x,
                weights.data,
                ids,
                *(sorted_choices or (None, None)),
                self._launch.counters,
                num_rows,
                experts.shard.start,
                num_local,
                next_power_of_2(num_local),
                top_k,
                next_power_of_2(top_k),
                len(out) // len(x),
            ),
            weights,
            shape,
            len(out),
            column_tiles * min(top_k, num_local),
        )

    def _launch_gemm(
        self,
        kernel: object,
        grid: tuple[int, ...],
        own_arguments: tuple[object, ...],
        weight: PackedWeight,
        shape: GemmShape,
        num_products: int,
        programs_for_one_row: int,
    ) -> None:
        """Launch either GEMM kernel, with the arguments that both take."""
        weight_format, known, card = weight.format, weight.known, self._launch.card
        checks: tuple[Tensor | None, ...] = (None,) * 7
        if known:
            tiles = ceil_div(weight.num_rows, shape.tile_columns)
            row_sums = self._new(num_products, tiles, ROW_SUMS, dtype=torch.float32)
            checks = known.answers, known.probe, known.wrong, known.output_sums, row_sums
            checks += alarm_tensors(known.alarm)
        self._launch(
            kernel,
            grid,
            *own_arguments,
            weight.bias,
            *checks,
            weight.out_features,
            weight.in_features,
            *_activation_arguments(weight.activation),
            weight_format.code,
            weight_format.group_size or gemm_shapes.whole_steps(weight.in_features),
            weight.data.shape[-1],
            weight_format.scales_offset(weight.in_features),
            shape.tile_columns,
            shape.tile_rows,
            *gemm_shapes.pipeline(shape, weight_format, self.dtype, programs_for_one_row, card),
            card.has_fp8,
            card.is_interpreter,
            num_warps=shape.num_warps,
            num_stages=1,
        )

    def _allow(
        self,
        shape: GemmShape,
        use: Hashable,
        weight: PackedWeight,
        shapes: tuple[GemmShape, ...],
        trial: Trial,
    ) -> GemmShape:
        """Return the shape to launch in: the one that is wanted, unless it fails its trial."""
        if self.fixed_shape or not self.trials:
            return self.fixed_shape or shape
        if self.dtype is torch.float32:  # Without tensor cores, a large tile only spills.
            shapes = tuple(each for each in shapes if each.tile_rows < LARGE.tile_rows)
            shape = shape if shape in shapes else MEDIUM

        def inputs(rows: int) -> Tensor:
            values = torch.rand(
                rows, weight.in_features, generator=torch.Generator().manual_seed(0)
            )
            return (values - 0.5).to(self._launch.device, self.dtype)

        def results(shape: GemmShape) -> Tensor:
            """The probe's answers count too, since they hash sums before any rounding."""
            if known := weight.known:
                answers, wrong = torch.zeros_like(known.answers), torch.zeros_like(known.wrong)
                alarm = Alarm.at(wrong[:1].expand(2, 1), 1)
                known = replace(known, answers=answers, wrong=wrong, alarm=alarm)
            parts = [trial(shape, inputs, replace(weight, known=known))]
            parts += [known.answers, known.wrong] if known else []
            return torch.cat([part.flatten().view(torch.uint8) for part in parts])

        return self.trials.allow(shape, (use, _kind_of(weight)), shapes, results)
