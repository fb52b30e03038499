"""Finds the shards that a rank will read, from the index alone, by building its part of the model.

The family's own code does the building, so the choice cannot differ from a real load's.
"""

from pathlib import Path

import torch

from lockstep.collectives.group import Group
from lockstep.model.config import ModelConfig
from lockstep.model.families import FAMILIES
from lockstep.model.loading.build import BuildOptions
from lockstep.model.loading.checkpoint import apply_aliases, read_index
from lockstep.model.loading.loader import Loader
from lockstep.model.loading.meta import MetaCheckpoint, SizeCounter


def shards_read(
    folder: Path,
    config: ModelConfig,
    build_options: BuildOptions,
    rank: int,
    world_size: int,
    expert_loads: list[list[int]],
) -> list[str]:
    """Return the shards that the rank reads. `expert_loads` is an expert profile's, or empty."""
    aliases = FAMILIES[config.model_type].aliases
    shard_of = {apply_aliases(name, aliases): shard for name, shard in read_index(folder).items()}
    checkpoint = MetaCheckpoint(None, shard_of.__contains__)
    ops = SizeCounter(torch.bfloat16, panel=1, read_every_expert=True)
    loader = Loader(checkpoint, config, ops, Group(rank, world_size))
    loader.expert_loads = iter(expert_loads)
    build_options.build(loader, lambda folder: MetaCheckpoint(None, lambda name: False))
    # Only its header tells how a weight is stored, and so which scales are read with it. All of a
    # module's tensors therefore count as read if any is.
    modules = {_module(name) for name in checkpoint.requested}
    return sorted({shard for name, shard in shard_of.items() if _module(name) in modules})


def _module(tensor: str) -> str:
    return tensor.rpartition(".")[0]
