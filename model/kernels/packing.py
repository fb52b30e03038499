"""Moves weights from the host to a back end's device and layout. Nothing else allocates them."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from lockstep.model.errors import ModelError
from lockstep.model.kernels.types import SWIGLU, Activation, Experts, PackedWeight
from lockstep.model.quantization.formats import INT8, HostWeight, WeightFormat
from lockstep.model.quantization.rounding import quantize

# Embeddings and the LM head are read this many rows at a time, so that few pages of the checkpoint
# are resident at once.
PIECE_ROWS = 2048
# A GPU reads about this many weights in the time of a gather and its two launches.
GPU_VALUES_PER_GATHER = 24 << 20


class Packer:
    """The part of a back end that stores weights. By default they are stored row-major."""

    # A matrix's rows are padded to a multiple of this. The CPU back end stores them in such panels.
    panel = 1
    # A matrix is split over ranks only if each is then spared this many values for each gather.
    values_per_gather = 0

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.quantize_to: WeightFormat | None = None  # For matrices that are not quantised yet.
        self.kv_dtype = dtype  # That of the paged KV cache.

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Allocate a tensor that lasts as long as the model."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pack_floats(self, values: Tensor) -> Tensor:
        """Copy a small tensor, such as a norm's weight or a bias, to the device as float32."""
        return self.empty(*values.shape, dtype=torch.float32).copy_(values)

    def pack_routing_table(self, name: str, ids: Tensor, count: int) -> Tensor:
        """Copy a hash-routing table, in which each token must have distinct experts below `count`.

        It is checked here, because the kernels index by it without a check.
        """
        ordered = ids.sort(1).values
        if ordered.min() < 0 or ordered.max() >= count or (ordered.diff(dim=1) == 0).any():
            raise ModelError(f"{name} must give each token different experts below {count}.")
        return self.empty(*ids.shape, dtype=torch.int32).copy_(ids)

    def pack_embedding(self, rows: int, width: int, read: Callable[[slice], Tensor]) -> Tensor:
        """Copy an embedding table, of which `read` returns a slice of rows at a time."""
        table = self.empty(rows, width, dtype=self.dtype)
        for piece in _pieces(rows):
            table[piece].copy_(read(piece))
        return table

    def pack(
        self, *parts: HostWeight, bias: Tensor | None = None, exact: bool = False
    ) -> PackedWeight:
        """Pack weights with the same input features as one, with their outputs end to end.

        With `exact` they are not quantised, even if `self.quantize_to` is set.
        """
        if not exact:
            parts = tuple(map(self.maybe_quantize, parts))
        fmt, run = next(groupby(parts, lambda part: part.format))
        leading = list(run)  # The parts up to the first change of format.
        remaining = parts[len(leading) :]
        out_features, in_features = sum(map(len, leading)), parts[0].in_features
        data = self._allocate(1, out_features, in_features, fmt)[0]
        self._lay_out(data, leading)
        packed_bias = None if bias is None else self.pack_floats(bias[:out_features])
        next_part = None
        if remaining:
            remaining_bias = None if bias is None else bias[out_features:]
            next_part = self.pack(*remaining, bias=remaining_bias, exact=exact)
        return PackedWeight(data, out_features, in_features, fmt, packed_bias, next_part=next_part)

    def pack_in_pieces(
        self, outputs: int, inputs: int, read: Callable[[slice], HostWeight]
    ) -> PackedWeight:
        """Pack a shard of the LM head, of which `read` returns a slice of rows at a time."""
        for piece in _pieces(outputs):
            weight = self.maybe_quantize(read(piece), sensitive=True)
            if piece.start == 0:
                data = self._allocate(1, outputs, inputs, weight.format)[0]
            self._lay_out(data[piece], [weight])
        return PackedWeight(data, outputs, inputs, weight.format)

    def pack_gate_up(
        self, weights: list[HostWeight], activation: Activation = SWIGLU
    ) -> PackedWeight:
        """Pack an MLP's gate, if it has one, together with its up projection, for `gate_up`."""
        weights = list(map(self.maybe_quantize, weights))
        packed = self._allocate_like(1, *weights)
        self._fill(packed, 0, *weights)
        return replace(packed, data=packed.data[0], activation=activation)

    def pack_batched(self, blocks: list[HostWeight]) -> PackedWeight:
        """Pack matrices of one shape, for `batched_gemm`."""
        packed = self._allocate_like(len(blocks), blocks[0])
        for index, block in enumerate(blocks):
            self._fill(packed, index, block)
        return packed

    def pack_experts(
        self,
        shard: range,
        read: Callable[[int], list[HostWeight]],
        activation: Activation = SWIGLU,
        read_biases: Callable[[int], list[Tensor]] | None = None,
    ) -> Experts:
        """Pack the experts in `shard`.

        `read` returns one expert's gate (if it has one), up and down weights, so only one expert
        is unpacked at a time. `read_biases` returns their biases.
        """
        for index, expert in enumerate(shard):
            *gate_up, down = map(self.maybe_quantize, read(expert))
            if index == 0:
                gate_ups = self._allocate_like(len(shard), *gate_up)
                downs = self._allocate_like(len(shard), down)
            self._fill(gate_ups, index, *gate_up)
            self._fill(downs, index, down)
        if read_biases:
            *gate_up_biases, down_biases = map(
                torch.stack, zip(*map(read_biases, shard), strict=True)
            )
            gate_ups = replace(gate_ups, bias=self._pack_biases(*gate_up_biases))
            downs = replace(downs, bias=self._pack_biases(down_biases))
        return Experts(replace(gate_ups, activation=activation), downs, shard, shard.stop)

    def pack_slices(
        self, shard: range, weights: list[HostWeight], size: int, activation: Activation
    ) -> Experts:
        """Cut an MLP's intermediate features into slices of `size`, and pack those as experts."""
        *gate_up, down = weights

        def read(index: int) -> list[HostWeight]:
            parts = [weight.output_slice(index * size, size) for weight in gate_up]
            return [*parts, down.input_slice(index * size, size)]

        return self.pack_experts(shard, read, activation)

    def _pack_biases(self, *biases: Tensor) -> Tensor:
        """Pack biases of [experts, outputs]. A gate and an up share each panel, as weights do."""
        columns = max(self.panel // len(biases), 1)
        padded = torch.nn.functional.pad(torch.stack(biases, 1), (0, -biases[0].shape[1] % columns))
        if self.panel > 1:
            padded = padded.unflatten(2, (-1, columns)).transpose(1, 2)
        return self.pack_floats(padded.flatten(1))

    def maybe_quantize(self, weight: HostWeight, sensitive: bool = False) -> HostWeight:
        """Apply `quantize_to`. A weight keeps 8 bits if it is `sensitive` or its inputs are odd."""
        if not self.quantize_to or weight.format.quantized:
            return weight
        needs_int8 = sensitive or weight.in_features % 2
        return self._quantize(weight, INT8 if needs_int8 else self.quantize_to)

    def _quantize(self, weight: HostWeight, fmt: WeightFormat) -> HostWeight:
        return quantize(weight, fmt)

    def _allocate_like(self, num_matrices: int, *like: HostWeight) -> PackedWeight:
        """Allocate matrices that each have room for all the weights in `like`."""
        out_features, in_features, fmt = len(like[0]), like[0].in_features, like[0].format
        data = self._allocate(num_matrices, len(like) * out_features, in_features, fmt)
        return PackedWeight(data, out_features, in_features, fmt)

    def _fill(self, packed: PackedWeight, index: int, *weights: HostWeight) -> None:
        assert all(weight.format == packed.format for weight in weights)
        self._lay_out(packed.data[index], *([weight] for weight in weights))

    def _allocate(
        self, num_matrices: int, rows: int, in_features: int, fmt: WeightFormat
    ) -> Tensor:
        rows += -rows % self.panel
        read_in_pairs = fmt.values.paired_inputs if fmt.quantized else self.dtype is torch.bfloat16
        if self.panel > 1 and in_features % 2 and read_in_pairs:
            kind, remedy = (
                (fmt.name, "--kernels torch") if fmt.quantized else ("bf16", "--dtype float32")
            )
            raise ModelError(
                f"The native kernels take {kind} inputs in pairs, but a matrix has "
                f"{in_features}. Use {remedy}."
            )
        if fmt.quantized:
            return self.empty(num_matrices, rows, fmt.row_bytes(in_features), dtype=torch.uint8)
        return self.empty(num_matrices, rows, in_features, dtype=self.dtype)

    def _lay_out(self, data: Tensor, *weights: list[HostWeight]) -> None:
        """Write one weight, or a gate and an up, to `data`. Each is a list of its parts."""
        parts = [part for weight in weights for part in weight]
        for rows, part in zip(data.split([len(part) for part in parts]), parts, strict=True):
            rows.copy_(part.data)


def _pieces(rows: int) -> list[slice]:
    return [slice(first, min(first + PIECE_ROWS, rows)) for first in range(0, rows, PIECE_ROWS)]
