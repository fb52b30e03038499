"""Finds weights that are not finite, or that would not be once the model holds them.

A step cannot be relied on to find them: a NaN in a router only changes which experts are chosen.
"""

import math

import torch
from torch import Tensor

# bfloat16 ends 0.4% below float32, so one limit serves for both of the model's dtypes.
MAX_WEIGHT = torch.finfo(torch.bfloat16).max
E4M3_NAN = 0x7F  # Apart from the sign bit.
E8M0_NAN = 0xFF


def value_fault(values: Tensor, limit: float = MAX_WEIGHT) -> str | None:
    """Describe a value that is NaN, infinite or larger than `limit`, or return None.

    It allocates nothing of the tensor's size, so the memory plan need not count it.
    """
    if not values.numel():
        return None
    if values.dtype is torch.float8_e4m3fn:
        # The format has no infinity. Its two NaNs are the largest signed and unsigned bytes.
        signed, unsigned = values.view(torch.int8).max(), values.view(torch.uint8).max()
        return "NaN" if signed == E4M3_NAN or unsigned == E4M3_NAN | 0x80 else None
    for value in map(float, values.aminmax()):
        if math.isnan(value):
            return "NaN"
        if math.isinf(value):
            return "infinity"
        if abs(value) > limit:
            return f"{value:.4g}, which would give an infinite weight"
    return None


def scale_fault(scales: Tensor, max_value: float) -> str | None:
    """Like `value_fault`, for float or E8M0 scales of quantised values up to `max_value`."""
    if scales.itemsize == 1:
        exponent = int(scales.view(torch.uint8).max())
        scales = torch.tensor(math.nan if exponent == E8M0_NAN else 2.0 ** (exponent - 127))
    return value_fault(scales, MAX_WEIGHT / max_value)
