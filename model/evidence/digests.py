"""Digests of rows of logits. Receipts hold those of `digests_of`, so it must not change."""

from functools import cache

import torch
from torch import Tensor

DIGEST_FACTOR = 0x9E3779B1


@cache
def column_factors(width: int, device: torch.device) -> Tensor:
    """They are odd, so that a change to any one logit changes the digest."""
    return ((2 * torch.arange(width, device=device) + 1) * DIGEST_FACTOR).int()


def digests_of(logits: Tensor, factors: Tensor) -> Tensor:
    """Return each row's sum of its logits' bits times their factors, modulo 2**32."""
    return (logits.view(torch.int32) * factors).sum(-1, dtype=torch.int32)


def folded_digests(logits: Tensor, factors: Tensor) -> Tensor:
    """Do the same with each upper half counted twice, or two flipped signs would cancel."""
    words = logits.view(torch.int32)
    return digests_of(words + (words >> 16), factors)
