"""The formats of weights in memory, and a weight in any of them. The loader, the memory plan and
the kernels all read from here.

A quantised weight is a matrix of bytes, with one row for each output feature:

    | values | padding | global scale | a scale for each group | a zero point for each | padding |

A weight is (value - zero point) * scale * global scale. Only some formats have zero points, which
are int8, or a global scale, which is float32.

Each row has its own copy of every scale that it uses. So in every format a shard may be cut at any
row, and rows may be fused, without regard to the blocks that share a scale in the checkpoint. The
exception is a weight that `with_paired_scales` has returned.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep.model.quantization.encodings import (
    BFLOAT16_SCALES,
    E2M1_VALUES,
    E4M3_SCALES,
    E4M3_VALUES,
    E8M0_SCALES,
    FLOAT32_SCALES,
    INT4_VALUES,
    INT8_VALUES,
    PAIRED_SCALES,
    ScaleType,
    ValueType,
    join_nibbles,
    split_nibbles,
)

ALIGNMENT = 16  # Bytes. Each row and its scales start at a multiple of this.
WHOLE_ROW = 0  # As a group size: all of a row's inputs share a scale.

# Types as safetensors headers name them.
FLOATS = ("BF16", "F16", "F32", "F64")
E8M0 = ("F8_E8M0", "U8")

# Stands for values in the model's dtype, which have no scales.
UNQUANTIZED = ValueType(0, 0, 1.0, FLOATS, Tensor.float)


@dataclass(frozen=True, slots=True)
class WeightFormat:
    """How a weight is laid out in memory, and how the kernels decode it."""

    name: str
    values: ValueType
    scales: ScaleType = FLOAT32_SCALES
    group_size: int = WHOLE_ROW  # The inputs that share a scale: all, or a divisor of 128.
    zero_points: bool = False
    # Whether the checkpoint's scales are for square blocks, so that a part which is made of whole
    # blocks can be transposed and stay quantised.
    transposable: bool = False

    @property
    def quantized(self) -> bool:
        return self.values is not UNQUANTIZED

    @property
    def code(self) -> int:
        """The format as cpu/csrc/dequantize.h and gpu/triton/dequantize.py take it."""
        return self.values.code | self.scales.code << 4 | self.zero_points << 7

    @property
    def stored_values(self) -> tuple[str, ...]:
        return self.values.stored

    @property
    def global_scale_bytes(self) -> int:
        return torch.float32.itemsize if self.scales is E4M3_SCALES else 0

    def with_group_size(self, group_size: int) -> "WeightFormat":
        """Return this format with another number of inputs for each scale."""
        return replace(self, group_size=group_size)

    def group_inputs(self, in_features: int) -> int:
        """Return the number of inputs in a full group."""
        return self.group_size or in_features

    def num_groups(self, in_features: int) -> int:
        return -(-in_features // self.group_inputs(in_features))

    def value_bytes(self, in_features: int) -> int:
        return in_features * self.values.bits // 8

    def scales_offset(self, in_features: int) -> int:
        """Return the byte at which a quantised row's scales start, with any global one first."""
        return _aligned(self.value_bytes(in_features))

    def row_bytes(self, in_features: int) -> int:
        """Return the size of a quantised row, with its scales and padding."""
        group_bytes = self.scales.dtype.itemsize + self.zero_points
        scale_bytes = self.global_scale_bytes + self.num_groups(in_features) * group_bytes
        return self.scales_offset(in_features) + _aligned(scale_bytes)


PLAIN = WeightFormat("plain", UNQUANTIZED)
# The checkpoint decides the group size of these three, and the integers' scales and zero points.
FP8 = WeightFormat("FP8", E4M3_VALUES, group_size=128, transposable=True)
INT8 = WeightFormat("int8", INT8_VALUES, group_size=128)
INT4 = WeightFormat("int4", INT4_VALUES, BFLOAT16_SCALES, group_size=128)
FP4 = WeightFormat("MXFP4", E2M1_VALUES, E8M0_SCALES, group_size=32)
NVFP4 = WeightFormat("NVFP4", E2M1_VALUES, E4M3_SCALES, group_size=16)


@dataclass(frozen=True)
class HostWeight:
    """A linear layer's weight, after it is read and before a back end packs it."""

    data: Tensor  # [out_features, in_features], or if quantised [out_features, row bytes]
    in_features: int
    format: WeightFormat = PLAIN

    @classmethod
    def plain(cls, values: Tensor) -> "HostWeight":
        return cls(values, values.shape[1])

    @classmethod
    def quantized(
        cls,
        values: Tensor,
        scales: Tensor,
        fmt: WeightFormat,
        zero_points: Tensor | None = None,
        global_scale: Tensor | None = None,
    ) -> "HostWeight":
        """Lay out quantised values with their scales. Each has a row for each output feature.

        The global scale may also be one number for all the rows.
        """
        in_features = values.shape[1] * 8 // fmt.values.bits
        rows = torch.zeros(len(values), fmt.row_bytes(in_features), dtype=torch.uint8)
        weight = cls(rows, in_features, fmt)
        weight._values().copy_(values.view(torch.uint8))
        weight._scales().copy_(scales)
        if zero_points is not None:
            weight._zero_points().copy_(zero_points)
        if global_scale is not None:
            weight._global_scale().copy_(global_scale)
        return weight

    @classmethod
    def placeholder(cls, out_features: int, in_features: int, fmt: WeightFormat) -> "HostWeight":
        """Make a weight that has the right shape but takes no memory, for a dry run."""
        if not fmt.quantized:
            return cls.plain(torch.zeros(()).expand(out_features, in_features))
        zero = torch.zeros((), dtype=torch.uint8)
        return cls(zero.expand(out_features, fmt.row_bytes(in_features)), in_features, fmt)

    def __len__(self) -> int:
        return len(self.data)

    def split(self, sizes: list[int]) -> list["HostWeight"]:
        """Cut the weight along its output features."""
        return [replace(self, data=rows) for rows in self.data.split(sizes)]

    def deinterleave(self) -> list["HostWeight"]:
        """Return the even output features, and the odd ones."""
        return [replace(self, data=self.data[first::2]) for first in (0, 1)]

    def output_slice(self, first: int, size: int) -> "HostWeight":
        """Return `size` output features from `first` on. Those past the end are zeros."""
        if self._is_placeholder:
            return HostWeight.placeholder(size, self.in_features, self.format)
        return replace(self, data=_padded_slice(self.data, 0, first, size))

    def input_slice(self, first: int, size: int) -> "HostWeight":
        """Like `output_slice`, for input features. Both ends must lie between groups of scales.

        A group that is a whole row may be cut anywhere between two bytes.
        """
        fmt = self.format
        if self._is_placeholder:
            return HostWeight.placeholder(len(self), size, fmt)
        if not fmt.quantized:
            return HostWeight.plain(_padded_slice(self.data, 1, first, size))
        first_group, groups = 0, 1
        if fmt.group_size != WHOLE_ROW:
            assert first % fmt.group_size == size % fmt.group_size == 0
            first_group, groups = first // fmt.group_size, size // fmt.group_size
        values = _padded_slice(self._values(), 1, fmt.value_bytes(first), fmt.value_bytes(size))
        scales = _padded_slice(self._scales(), 1, first_group, groups)
        zero_points = None
        if fmt.zero_points:
            zero_points = _padded_slice(self._zero_points(), 1, first_group, groups)
            if (end := max(self.in_features - first, 0)) < size:
                values = _zeroed_from(end, values, zero_points, fmt)
        global_scale = self._global_scale() if fmt.global_scale_bytes else None
        return HostWeight.quantized(values, scales, fmt, zero_points, global_scale)

    def with_paired_scales(self) -> "HostWeight":
        """Halve the size of block FP8's scales, by sharing them between each two rows.

        This must be a whole weight as it was read, and the result must not be cut.
        """
        if not self.format.transposable or len(self) % 2:
            return self
        fmt = replace(self.format, scales=PAIRED_SCALES, transposable=False)
        if self._is_placeholder:
            return HostWeight.placeholder(len(self), self.in_features, fmt)
        halves = self._scales()[::2, :, None].contiguous().view(PAIRED_SCALES.dtype)
        return HostWeight.quantized(self._values(), halves.transpose(1, 2).flatten(0, 1), fmt)

    def dequantize(self) -> Tensor:
        fmt = self.format
        if not fmt.quantized:
            return self.data
        if self._is_placeholder:
            return HostWeight.placeholder(len(self), self.in_features, PLAIN).data
        values, scales = fmt.values.decode(self._values()), fmt.scales.decode(self._scales())
        if fmt.zero_points:
            values -= _for_each_input(self._zero_points(), fmt, self.in_features)
        if fmt.global_scale_bytes:
            scales = scales * self._global_scale()
        return values * _for_each_input(scales, fmt, self.in_features)

    def transposed(self, whole_blocks: bool) -> "HostWeight":
        """Swap the in and out features, dequantising unless the format allows otherwise.

        `whole_blocks` says that these rows are whole square blocks of the checkpoint's scales.
        """
        if not (self.format.transposable and whole_blocks):
            return HostWeight.plain(self.dequantize().T)
        if self._is_placeholder:
            return HostWeight.placeholder(self.in_features, len(self), self.format)
        size = self.format.group_size
        scales = self._scales()[::size].T.repeat_interleave(size, 0)[: self.in_features]
        return HostWeight.quantized(self._values().T, scales, self.format)

    @property
    def _is_placeholder(self) -> bool:
        return self.data.stride(1) == 0

    def _values(self) -> Tensor:
        return self.data[:, : self.format.value_bytes(self.in_features)]

    def _global_scale(self) -> Tensor:
        return self._past_values(0, 1, torch.float32)

    def _scales(self) -> Tensor:
        fmt = self.format
        groups = fmt.num_groups(self.in_features)
        return self._past_values(fmt.global_scale_bytes, groups, fmt.scales.dtype)

    def _zero_points(self) -> Tensor:
        fmt = self.format
        groups = fmt.num_groups(self.in_features)
        offset = fmt.global_scale_bytes + groups * fmt.scales.dtype.itemsize
        return self._past_values(offset, groups, torch.int8)

    def _past_values(self, offset: int, count: int, dtype: torch.dtype) -> Tensor:
        """View `count` numbers in each row, from `offset` bytes past the values' padding."""
        first = self.format.scales_offset(self.in_features) + offset
        return self.data.narrow(1, first, count * dtype.itemsize).view(dtype)


def _for_each_input(by_group: Tensor, fmt: WeightFormat, in_features: int) -> Tensor:
    return by_group.repeat_interleave(fmt.group_inputs(in_features), 1)[:, :in_features]


def _zeroed_from(end: int, values: Tensor, zero_points: Tensor, fmt: WeightFormat) -> Tensor:
    """Give the inputs from `end` on their groups' zero points, so that they decode to 0."""
    in_features = values.shape[1] * 8 // fmt.values.bits
    codes = split_nibbles(values) if fmt.values.bits == 4 else values.clone()
    codes[:, end:] = _for_each_input(zero_points.view(torch.uint8), fmt, in_features)[:, end:]
    return join_nibbles(codes) if fmt.values.bits == 4 else codes


def _padded_slice(values: Tensor, dim: int, first: int, size: int) -> Tensor:
    part = values[:, first : first + size] if dim else values[first : first + size]
    if missing := size - part.shape[dim]:
        return torch.nn.functional.pad(part, (0, missing) if dim else (0, 0, 0, missing))
    return part


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
