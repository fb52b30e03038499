"""How the options divide the ranks into attention groups and replicas."""

from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.ranks.options import Options


def attention_groups(options: Options, world_size: int, back_end: str) -> AttentionGroups:
    """The kernels of torch check no cache, so by default each rank has a copy to compare."""
    replicas = options.attention_replicas or (world_size if back_end == "torch" else 1)
    return AttentionGroups.of(world_size, options.data_parallel_size, replicas)
