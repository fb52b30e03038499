"""The number types that a quantised weight's values and scales may have in memory."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True, slots=True)
class ValueType:
    """A type of quantised values. Of two that share a byte, the first is in the low four bits."""

    code: int  # Mirrored in cpu/csrc/dequantize.h.
    bits: int
    max_value: float  # The largest magnitude, after any zero point is subtracted.
    stored: tuple[str, ...]  # As safetensors headers name it, if it is not packed into words.
    decode: Callable[[Tensor], Tensor]  # The reference decoder, from bytes to float32.
    paired_inputs: bool = True  # Whether the CPU's decoder needs an even number of inputs.


@dataclass(frozen=True, slots=True)
class ScaleType:
    """A type of the scales by which groups of values are multiplied."""

    code: int  # Mirrored in cpu/csrc/dequantize.h.
    dtype: torch.dtype
    decode: Callable[[Tensor], Tensor] = Tensor.float


def split_nibbles(pairs: Tensor) -> Tensor:
    """Give each four bits of a matrix of bytes a byte of their own."""
    return torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)


def join_nibbles(values: Tensor) -> Tensor:
    """The inverse of `split_nibbles`. It keeps only the low four bits of each byte."""
    return values[:, 0::2] & 15 | values[:, 1::2] << 4


def decode_e8m0(exponents: Tensor) -> Tensor:
    """Convert E8M0 bytes, which are powers of two, to float32."""
    return (exponents.view(torch.uint8).int() << 23).view(torch.float32)


def _decode_e4m3(values: Tensor) -> Tensor:
    return values.view(torch.float8_e4m3fn).float()


def _decode_e2m1(values: Tensor) -> Tensor:
    table = torch.tensor([*E2M1_MAGNITUDES, *(-x for x in E2M1_MAGNITUDES)], device=values.device)
    return table[split_nibbles(values).long()]


def _decode_paired(halves: Tensor) -> Tensor:
    joined = torch.stack([halves[0::2], halves[1::2]], 2).view(torch.float32)
    return joined[..., 0].repeat_interleave(2, 0)


def _decode_int8(values: Tensor) -> Tensor:
    return values.view(torch.int8).float()


def _decode_int4(values: Tensor) -> Tensor:
    return (split_nibbles(values) ^ 8).float() - 8


E4M3_VALUES = ValueType(8, 8, 448.0, ("F8_E4M3",), _decode_e4m3)
E2M1_VALUES = ValueType(4, 4, E2M1_MAGNITUDES[-1], ("I8", "U8"), _decode_e2m1)
# Integers are in two's complement.
INT8_VALUES = ValueType(9, 8, 255.0, ("I8",), _decode_int8, paired_inputs=False)
INT4_VALUES = ValueType(5, 4, 15.0, (), _decode_int4)
INTEGER_VALUES = {4: INT4_VALUES, 8: INT8_VALUES}  # By their bits.

FLOAT32_SCALES = ScaleType(0, torch.float32)
BFLOAT16_SCALES = ScaleType(1, torch.bfloat16)
FLOAT16_SCALES = ScaleType(2, torch.float16)
E8M0_SCALES = ScaleType(3, torch.uint8, decode_e8m0)
# These come with a float32 global scale, which multiplies them.
E4M3_SCALES = ScaleType(4, torch.uint8, _decode_e4m3)
# Two rows share float32 scales. The even row holds the low half of each, and the odd row the high.
PAIRED_SCALES = ScaleType(5, torch.int16, _decode_paired)
