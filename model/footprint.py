"""What layers need beside their weights. Each declares its own, and the memory plan sums them."""

from dataclasses import dataclass, field, fields
from operator import add, or_

import torch

from model.kernels.types import Buffer, PackedWeight

_GREATEST = {"join": max}
_UNION = {"join": or_}


@dataclass(frozen=True)
class Footprint:
    token_bytes: int = 0  # Of KV cache.
    grouped: tuple[tuple[int, int], ...] = ()  # So many tokens take so many bytes of it.
    slack_bytes: int = 0  # Behind the KV cache's last block.
    # One sequence's recurrent state.
    recurrent_layers: int = 0
    h_values: int = 0
    window_bytes: int = 0  # All of it that is not h.
    replay_bytes: int = 0  # What it takes to replay one row.
    draft_rotary_dim: int = 0  # A draft model has a table of its own...
    aux_layers: int = 0  # ...and keeps this many layers' outputs through the step.
    # Layers take turns with all that follows.
    rotary_dim: int = field(default=0, metadata=_GREATEST)
    # A card's working memory: for each row, for each position of the context, and in any case.
    gpu_row_bytes: int = field(default=0, metadata=_GREATEST)
    split_bytes: int = field(default=0, metadata=_GREATEST)
    fixed_bytes: int = field(default=0, metadata=_GREATEST)
    max_in_features: int = field(default=0, metadata=_GREATEST)  # Of a matrix product.
    top_k: int = field(default=0, metadata=_GREATEST)  # Experts for a row...
    expert_intermediate_size: int = field(
        default=0, metadata=_GREATEST
    )  # ...and each one's inner width.
    buffers: frozenset[Buffer] = field(default=frozenset(), metadata=_UNION)
    scan_buffers: frozenset[Buffer] = field(default=frozenset(), metadata=_UNION)

    def block_bytes(self, size: int) -> int:
        return size * self.token_bytes + sum(-(-size // n) * each for n, each in self.grouped)

    def __add__(self, other: "Footprint") -> "Footprint":
        joins = {each.name: each.metadata.get("join", add) for each in fields(self)}
        return Footprint(
            **{key: join(getattr(self, key), getattr(other, key)) for key, join in joins.items()}
        )


def buffer_footprint(operation: str, width: int, dtype: torch.dtype) -> Footprint:
    return Footprint(buffers=frozenset({Buffer(operation, width, dtype)}))


def gemm_footprint(matrix: PackedWeight | None, name: str = "linear") -> Footprint:
    if matrix is None:
        return Footprint()
    return Footprint(max_in_features=matrix.in_features) + buffer_footprint(
        name, matrix.total_out_features, torch.float32
    )
