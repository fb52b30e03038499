"""Rotary embeddings' frequencies, from a config."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from model.kernels.types import Rotary

ROPE_TYPES = ("default", "yarn")
PIECE = 4096


def rotary_of(config: Any, head_dim: int, label: str | None = None) -> Rotary:
    """`label` names one of the config's sets of parameters, where it has several."""
    rope = config.rope_parameters[label] if label else config.rope_parameters
    if rope["rope_type"] == "yarn":
        frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](config, layer_type=label)
        return Rotary(tuple(frequencies.tolist()), float(magnitude))
    dim = int(head_dim * rope.get("partial_rotary_factor", 1.0))
    powers = torch.arange(0, dim, 2, dtype=torch.float32) / dim
    return Rotary(tuple((1.0 / rope["rope_theta"] ** powers).tolist()))


@lru_cache(maxsize=1)
def rotary_table(rotary: Rotary, length: int, device: torch.device) -> Tensor:
    """For each position the cosines, then the sines."""
    frequencies = torch.tensor(rotary.frequencies)
    table = torch.empty(length, 2 * len(frequencies), device=device)
    for positions in torch.arange(length).split(PIECE):
        # The angles round to float32, as they did in training.
        angles = torch.outer(positions.float(), frequencies).double()
        factors = torch.cat([angles.cos(), angles.sin()], 1).float() * rotary.magnitude
        table.narrow(0, int(positions[0]), len(positions)).copy_(factors)
    return table
