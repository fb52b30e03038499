"""A matrix as a checkpoint has it, quantised or not.

Quantised weights are rows of bytes: the row's codes, then its own copy of each scale that it uses.
So rows can be cut and joined without regard to the checkpoint's blocks.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 16
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class WeightFormat(NamedTuple):
    """8 bits is E4M3 or an integer, with float32 scales; 4 is E2M1 with E8M0 scales; 0 is plain."""

    bits: int = 0
    group: int = 0  # Inputs that share a scale.
    integer: bool = False

    @property
    def code(self) -> int:
        """How the kernels know it."""
        return self.bits + self.integer

    def scales_at(self, inputs: int) -> int:
        return _aligned(inputs * self.bits // 8)

    def scale_bytes(self, inputs: int) -> int:
        return -(-inputs // self.group) * (4 if self.bits == 8 else 1)

    def row_bytes(self, inputs: int) -> int:
        return self.scales_at(inputs) + _aligned(self.scale_bytes(inputs))


PLAIN = WeightFormat()
INT8 = WeightFormat(8, 128, integer=True)


@dataclass(frozen=True)
class HostWeight:
    data: Tensor  # [outputs, inputs], or if quantised [outputs, row bytes]
    in_features: int
    format: WeightFormat = PLAIN

    @classmethod
    def plain(cls, values: Tensor) -> "HostWeight":
        return cls(values, values.shape[1])

    @classmethod
    def quantized(cls, codes: Tensor, scales: Tensor, form: WeightFormat) -> "HostWeight":
        """Both have a row for each output."""
        inputs = codes.shape[1] * 8 // form.bits
        rows = torch.zeros(len(codes), form.row_bytes(inputs), dtype=torch.uint8)
        rows[:, : codes.shape[1]] = codes.view(torch.uint8)
        weight = cls(rows, inputs, form)
        weight._scales().copy_(scales)
        return weight

    def to_int8(self) -> "HostWeight":
        """Each group of a row's inputs is scaled so that its largest is 127, and rounded."""
        padded = torch.nn.functional.pad(self.data, (0, -self.in_features % INT8.group))
        groups = padded.unflatten(1, (-1, INT8.group)).to(torch.float32, copy=True)
        scales = groups.abs().amax(2, keepdim=True) / 127
        codes = groups.div_(scales.clamp(min=torch.finfo().tiny)).round_().to(torch.int8)
        return HostWeight.quantized(codes.flatten(1)[:, : self.in_features], scales[..., 0], INT8)

    def __len__(self) -> int:
        return len(self.data)

    def split(self, sizes: list[int]) -> list["HostWeight"]:
        return [replace(self, data=rows) for rows in self.data.split(sizes)]

    def dequantize(self) -> Tensor:
        if not self.format.bits:
            return self.data
        codes, scales = self._codes(), self._scales()
        if self.format.bits == 8:
            values = codes.view(torch.int8 if self.format.integer else torch.float8_e4m3fn).float()
        else:
            table = torch.tensor([*E2M1, *(-value for value in E2M1)], device=codes.device)
            values = table[torch.stack([codes & 15, codes >> 4], 2).flatten(1).long()]
            scales = powers_of_two(scales)
        return values * scales.repeat_interleave(self.format.group, 1)[:, : self.in_features]

    def transposed(self, whole_blocks: bool) -> "HostWeight":
        """It stays quantised if these rows are `whole_blocks` of square FP8 blocks."""
        if self.format.bits != 8 or not whole_blocks:
            return HostWeight.plain(self.dequantize().T)
        size = self.format.group
        scales = self._scales()[::size].T.repeat_interleave(size, 0)[: self.in_features]
        return HostWeight.quantized(self._codes().T, scales, self.format)

    def _codes(self) -> Tensor:
        return self.data[:, : self.in_features * self.format.bits // 8]

    def _scales(self) -> Tensor:
        form = self.format
        scales = self.data.narrow(
            1, form.scales_at(self.in_features), form.scale_bytes(self.in_features)
        )
        if form.bits != 8:
            return scales
        return (scales if scales.stride(1) == 1 else scales.contiguous()).view(torch.float32)


def powers_of_two(exponents: Tensor) -> Tensor:
    """E8M0 bytes as float32."""
    return (exponents.view(torch.uint8).int() << 23).view(torch.float32)


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
