"""The table of cosines and sines that grouped-query attention uses for RoPE."""

from functools import lru_cache

import torch
from torch import Tensor

from lockstep.model.kernels.types import Rotary

CHUNK_POSITIONS = 4096  # The table is filled in chunks, to keep the float64 temporaries small.


@lru_cache(maxsize=1)
def rotary_table(rotary: Rotary, length: int, device: torch.device) -> Tensor:
    """Return each position's cosines followed by its sines. The cache lets layers share a table."""
    frequencies = torch.tensor(rotary.frequencies)
    table = torch.empty(length, 2 * len(frequencies), device=device)
    for positions in torch.arange(length).split(CHUNK_POSITIONS):
        # The angles are rounded to float32, as they were in training.
        angles = torch.outer(positions.float(), frequencies).double()
        factors = torch.cat([angles.cos(), angles.sin()], 1).float() * rotary.magnitude
        table.narrow(0, int(positions[0]), len(positions)).copy_(factors)
    return table
