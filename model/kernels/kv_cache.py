"""The values of an FP8 KV cache, which are E4M3 and are held as plain bytes.

A value is rounded to nearest even, and one beyond ±448 becomes that limit. One that is not finite
becomes NaN. Each is rounded alone, so no bit depends on how a prompt is cut into chunks.
"""

import torch
from torch import Tensor

FP8_CACHE = torch.uint8
E4M3_MAX = torch.finfo(torch.float8_e4m3fn).max


def to_cache(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert values for a cache of that dtype."""
    if dtype is not FP8_CACHE:
        return values.to(dtype)
    clamped = values.clamp(-E4M3_MAX, E4M3_MAX).where(values.isfinite(), torch.nan)
    return clamped.to(torch.float8_e4m3fn).view(FP8_CACHE)


def from_cache(cached: Tensor) -> Tensor:
    """Convert a cache's values to float32."""
    return (cached.view(torch.float8_e4m3fn) if cached.dtype is FP8_CACHE else cached).float()
