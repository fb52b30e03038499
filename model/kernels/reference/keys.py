"""Keys: a float and a token id in one int64, which sorts by the float and then by the lower id."""

import torch
from torch import Tensor

INT31 = 0x7FFFFFFF
WORD = 0xFFFFFFFF
INFINITY_BITS = 0x7F800000


def to_keys(values: Tensor, first_id: int = 0) -> Tensor:
    """Make keys of float32 values, whose last dimension has the ids from `first_id` on."""
    bits = (values + 0.0).view(torch.int32).long()  # Adding zero makes -0 tie with +0.
    ids = torch.arange(values.shape[-1], device=values.device) + first_id
    return (bits ^ ((bits >> 31) & INT31)) * 2**32 + (INT31 - ids)


def key_tokens(keys: Tensor) -> Tensor:
    return (INT31 - (keys & INT31)).int()


def key_values(keys: Tensor) -> Tensor:
    sortable = (keys >> 32).int()
    return (sortable ^ ((sortable >> 31) & INT31)).view(torch.float32)


def best_tokens(keys: Tensor, vocab_size: int) -> Tensor:
    """Decode the largest of the ranks' `local_argmax` keys. See `Kernels.global_argmax`."""
    top = keys.amax(0)
    tokens = key_tokens(top)
    return tokens.where((top < INFINITY_BITS << 32) & (tokens < vocab_size), -1)
