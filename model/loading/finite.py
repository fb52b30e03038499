"""Finds weights that are not finite, or that would not be once the model holds them.

A step cannot be relied on to find them: a NaN in a router only changes which experts are chosen.
"""

import math

import numpy as np
import torch
from torch import Tensor

# bfloat16 ends 0.4% below float32, so one limit serves for both of the model's dtypes.
MAX_WEIGHT = torch.finfo(torch.bfloat16).max
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # By their bytes.
E8M0_NAN = 0xFF


def value_fault(values: Tensor, limit: float = MAX_WEIGHT) -> str | None:
    """Describe a value that is NaN, infinite or larger than `limit`, or return None.

    It allocates nothing of the tensor's size, so the memory plan need not count it.
    """
    if not values.numel():
        return None
    for value in _extremes(values):
        if math.isnan(value):
            return "NaN"
        if math.isinf(value):
            return "infinity"
        if abs(value) > limit:
            return f"{value:.4g}, which would give an infinite weight"
    return None


def _extremes(values: Tensor) -> list[float]:
    """Return the value of each sign that is farthest from zero, where NaN is the farthest.

    Those are the floats whose bits make the largest signed and the largest unsigned integer. That
    is faster to find than a float's maximum, which FP8 does not even have.
    """
    signed = values.view(INTEGERS[values.itemsize]).numpy()
    unsigned = signed.view(f"u{values.itemsize}")
    bits = np.array([signed.max(), unsigned.max().view(signed.dtype)])
    return torch.from_numpy(bits).view(values.dtype).tolist()


def scale_fault(scales: Tensor, max_value: float) -> str | None:
    """Like `value_fault`, for float or E8M0 scales of quantised values up to `max_value`."""
    if scales.itemsize == 1:
        exponent = int(scales.view(torch.uint8).max())
        scales = torch.tensor(math.nan if exponent == E8M0_NAN else 2.0 ** (exponent - 127))
    return value_fault(scales, MAX_WEIGHT / max_value)
