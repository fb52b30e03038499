"""The table of weight formats, and a weight in any of them. The loader, the memory plan and the
kernels all read from here.

In memory a quantised weight is a matrix of bytes, with one row for each output feature:

    | quantised values | padding | one scale for each group of inputs | padding |

Each row has its own copy of every scale that it uses. So in every format a shard may be cut at any
row, and rows may be fused, without regard to the blocks that share a scale in the checkpoint.

A new format is an entry in the table below, a reader in readers.py, and a decoder in the kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

ALIGNMENT = 16  # Bytes. Each row and its scales start at a multiple of this.
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# Types as safetensors headers name them.
FLOATS = ("BF16", "F16", "F32", "F64")
E8M0 = ("F8_E8M0", "U8")


def decode_e8m0(exponents: Tensor) -> Tensor:
    """Convert E8M0 bytes, which are powers of two, to float32."""
    return (exponents.view(torch.uint8).int() << 23).view(torch.float32)


def _decode_e4m3(values: Tensor) -> Tensor:
    return values.view(torch.float8_e4m3fn).float()


def _decode_e2m1(values: Tensor) -> Tensor:
    """Each byte holds two values, the first in its low four bits."""
    table = torch.tensor([*E2M1_MAGNITUDES, *(-x for x in E2M1_MAGNITUDES)], device=values.device)
    return table[torch.stack([values & 15, values >> 4], 2).flatten(1).long()]


def _decode_int8(values: Tensor) -> Tensor:
    return values.view(torch.int8).float()


@dataclass(frozen=True, slots=True, kw_only=True)
class WeightFormat:
    """How a weight is stored in a checkpoint and in memory, and how the kernels decode it."""

    name: str

    # In a checkpoint: the types that the values and the scales may have.
    stored_values: tuple[str, ...] = ()
    stored_scales: tuple[str, ...] = ()
    max_value: float = 1.0  # The largest magnitude of a stored value, before it is scaled.

    # In memory.
    bits: int = 0  # Of one value. 0 is for values in the model's dtype, without scales.
    group_size: int = 0  # The inputs that share a scale.
    scale_dtype: torch.dtype = torch.float32
    # Whether a part that is made of whole square blocks can be transposed and stay quantised.
    transposable: bool = False

    # In the kernels.
    code: int  # Selects the decoder in cpu/csrc/dequantize.h and gpu/triton/gemm.py.
    paired_inputs: bool = False  # Whether the CPU's decoder takes inputs two at a time.
    # The reference decoder: these give float32 from the values' bytes, and from the scales.
    decode_values: Callable[[Tensor], Tensor] = Tensor.float
    decode_scales: Callable[[Tensor], Tensor] = Tensor.float

    @property
    def quantized(self) -> bool:
        return self.bits > 0

    def with_group_size(self, group_size: int) -> "WeightFormat":
        """Return this format with another number of inputs for each scale."""
        return replace(self, group_size=group_size)

    def value_bytes(self, in_features: int) -> int:
        return in_features * self.bits // 8

    def scale_bytes(self, in_features: int) -> int:
        return -(-in_features // self.group_size) * self.scale_dtype.itemsize

    def scales_offset(self, in_features: int) -> int:
        """Return the byte at which a quantised row's scales start."""
        return _aligned(self.value_bytes(in_features))

    def row_bytes(self, in_features: int) -> int:
        """Return the size of a quantised row, with its scales and padding."""
        return self.scales_offset(in_features) + _aligned(self.scale_bytes(in_features))


PLAIN = WeightFormat(name="plain", stored_values=FLOATS, code=0)
# E4M3 values, with one scale for each block of outputs and inputs. config.json gives the block.
FP8 = WeightFormat(
    name="FP8",
    stored_values=("F8_E4M3",),
    stored_scales=E8M0 + FLOATS,
    max_value=torch.finfo(torch.float8_e4m3fn).max,
    bits=8,
    group_size=128,
    transposable=True,
    code=8,
    paired_inputs=True,
    decode_values=_decode_e4m3,
)
# E2M1 values, with an E8M0 scale for each 32 inputs of a row.
FP4 = WeightFormat(
    name="FP4",
    stored_values=("I8", "U8"),
    stored_scales=E8M0,
    max_value=E2M1_MAGNITUDES[-1],
    bits=4,
    group_size=32,
    scale_dtype=torch.uint8,
    code=4,
    paired_inputs=True,
    decode_values=_decode_e2m1,
    decode_scales=decode_e8m0,
)
# Never read from a checkpoint: --quantization int8 makes it from plain weights as they load.
INT8 = WeightFormat(name="int8", bits=8, group_size=128, code=9, decode_values=_decode_int8)

FORMATS = (PLAIN, FP8, FP4, INT8)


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
    def quantized(cls, values: Tensor, scales: Tensor, fmt: WeightFormat) -> "HostWeight":
        """Lay out quantised values with their scales. Both have a row for each output feature."""
        in_features = values.shape[1] * 8 // fmt.bits
        rows = torch.zeros(len(values), fmt.row_bytes(in_features), dtype=torch.uint8)
        rows[:, : values.shape[1]] = values.view(torch.uint8)
        weight = cls(rows, in_features, fmt)
        weight._scales().copy_(scales)
        return weight

    @classmethod
    def placeholder(cls, out_features: int, in_features: int, fmt: WeightFormat) -> "HostWeight":
        """Make a quantised weight that has the right shape but takes no memory, for a dry run."""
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
        return replace(self, data=_padded_slice(self.data, 0, first, size))

    def input_slice(self, first: int, size: int) -> "HostWeight":
        """Like `output_slice`, for input features. Both ends must lie between groups of scales."""
        fmt = self.format
        if not fmt.quantized:
            return HostWeight.plain(_padded_slice(self.data, 1, first, size))
        assert first % fmt.group_size == size % fmt.group_size == 0
        values = _padded_slice(self._values(), 1, fmt.value_bytes(first), fmt.value_bytes(size))
        scales = _padded_slice(self._scales(), 1, first // fmt.group_size, size // fmt.group_size)
        return HostWeight.quantized(values, scales, fmt)

    def to_int8(self) -> "HostWeight":
        """Quantise a plain weight: scale each group so that its largest value is 127, and round."""
        padded = torch.nn.functional.pad(self.data, (0, -self.in_features % INT8.group_size))
        groups = padded.unflatten(1, (-1, INT8.group_size)).to(torch.float32, copy=True)
        scales = groups.abs().amax(2, keepdim=True) / 127
        values = groups.div_(scales.clamp(min=torch.finfo().tiny)).round_().to(torch.int8)
        return HostWeight.quantized(values.flatten(1)[:, : self.in_features], scales[..., 0], INT8)

    def dequantize(self) -> Tensor:
        fmt = self.format
        if not fmt.quantized:
            return self.data
        scales = fmt.decode_scales(self._scales()).repeat_interleave(fmt.group_size, 1)
        return fmt.decode_values(self._values()) * scales[:, : self.in_features]

    def transposed(self, whole_blocks: bool) -> "HostWeight":
        """Swap the in and out features, dequantising unless the format allows otherwise.

        `whole_blocks` says that these rows are whole square blocks of the checkpoint's scales.
        """
        if not (self.format.transposable and whole_blocks):
            return HostWeight.plain(self.dequantize().T)
        size = self.format.group_size
        scales = self._scales()[::size].T.repeat_interleave(size, 0)[: self.in_features]
        return HostWeight.quantized(self._values().T, scales, self.format)

    def _values(self) -> Tensor:
        return self.data[:, : self.format.value_bytes(self.in_features)]

    def _scales(self) -> Tensor:
        fmt, in_features = self.format, self.in_features
        scales = self.data.narrow(1, fmt.scales_offset(in_features), fmt.scale_bytes(in_features))
        if scales.stride(1) != 1:  # A placeholder's bytes cannot be viewed as a wider type.
            scales = scales.contiguous()
        return scales.view(fmt.scale_dtype)


def _padded_slice(values: Tensor, dim: int, first: int, size: int) -> Tensor:
    part = values.narrow(dim, first, min(size, values.shape[dim] - first))
    if missing := size - part.shape[dim]:
        return torch.nn.functional.pad(part, (0, missing) if dim else (0, 0, 0, missing))
    return part


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
