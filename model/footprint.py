"""What layers need beside their weights: memory, and arithmetic that grows with the context.

Each layer declares its own, and the plan adds them up.
"""

from dataclasses import dataclass, field, fields
from operator import add, or_

import torch

from lockstep.model.kernels.types import SPLIT_ROWS, Buffer, PackedWeight
from lockstep.model.records import find_all

_MAX = {"combine": max}
_UNION = {"combine": or_}


@dataclass(frozen=True)
class Footprint:
    """What one or more layers need. `+` gives the needs of both operands together."""

    # The KV cache.
    token_bytes: int = 0  # For each token.
    # Each is (n, bytes): one compressed entry of that size for every n tokens.
    compressed_entries: tuple[tuple[int, int], ...] = ()
    slack_bytes: int = 0  # After the last block.

    # One sequence's recurrent state.
    recurrent_layers: int = 0
    h_values: int = 0  # Values in the state matrices h, whose dtype is an option.
    window_bytes: int = 0  # All the state that is not h.
    replay_bytes: int = 0  # What is kept of one draft row, in order to replay it.

    summed_inputs: int = 0  # The values of `output_sums`, for all but the routed experts.

    # A decoding step's work. The first is for one row in all matrices but the routed experts, and
    # the second for one row in one expert of each layer.
    multiply_adds: int = 0
    expert_multiply_adds: int = 0
    launches: int = 0  # Of a GPU's kernels.
    # For each all-gather among the ranks of a replica, its bytes for each row.
    gathered_bytes: tuple[int, ...] = ()

    # A draft model.
    draft_rotary_dim: int = 0  # It has a RoPE table of its own.
    aux_layers: int = 0  # The layers whose outputs are kept for it through the step.

    # Attention's operations for one row and one position of its context: in all layers, and in
    # the costliest one.
    attention_flops: int = 0
    layer_attention_flops: int = field(default=0, metadata=_MAX)

    # Layers share all that follows, so the largest need counts, and not the sum.
    rotary_dim: int = field(default=0, metadata=_MAX)
    # A GPU's workspace: for each row, for each position of the context, and a fixed part.
    gpu_row_bytes: int = field(default=0, metadata=_MAX)
    split_bytes: int = field(default=0, metadata=_MAX)
    fixed_bytes: int = field(default=0, metadata=_MAX)
    max_in_features: int = field(default=0, metadata=_MAX)  # Of any GEMM.
    top_k: int = field(default=0, metadata=_MAX)  # Experts for each row.
    expert_intermediate_size: int = field(default=0, metadata=_MAX)
    expert_width: int = field(default=0, metadata=_MAX)  # Of an expert's input and its output.
    # The buffers that a back end may reuse for results. The recurrent scan's are counted apart.
    buffers: frozenset[Buffer] = field(default=frozenset(), metadata=_UNION)
    recurrent_buffers: frozenset[Buffer] = field(default=frozenset(), metadata=_UNION)
    # With several attention groups, these hold the rows of all of them.
    dispatch_buffers: frozenset[Buffer] = field(default=frozenset(), metadata=_UNION)

    def block_bytes(self, size: int) -> int:
        """Return the bytes of a KV block of `size` tokens."""
        return size * self.token_bytes + sum(
            -(-size // n) * each for n, each in self.compressed_entries
        )

    def __add__(self, other: "Footprint") -> "Footprint":
        combined = {}
        for each in fields(self):
            combine = each.metadata.get("combine", add)
            combined[each.name] = combine(getattr(self, each.name), getattr(other, each.name))
        return Footprint(**combined)


def attention_footprint(multiply_adds: int) -> Footprint:
    """Return the need of a layer that does this much for each row and position of its context."""
    return Footprint(attention_flops=2 * multiply_adds, layer_attention_flops=2 * multiply_adds)


def buffer_footprint(operation: str, width: int, dtype: torch.dtype) -> Footprint:
    """Return the need for one result buffer, with rows of `width` values."""
    return Footprint(buffers=frozenset({Buffer(operation, width, dtype)}))


def gemm_footprint(weight: PackedWeight | None, name: str = "linear") -> Footprint:
    """Return what `Kernels.linear` needs for this weight, if there is one."""
    if weight is None:
        return Footprint()
    result = buffer_footprint(name, weight.total_out_features, torch.float32)
    return result + Footprint(max_in_features=weight.in_features) + products_footprint(weight)


def products_footprint(*weights: PackedWeight) -> Footprint:
    """Return the work of these weights' products, and what their checks keep."""
    parts = list(find_all(PackedWeight, weights))
    return Footprint(
        summed_inputs=sum(w.data.shape[:-2].numel() * w.in_features for w in parts),
        multiply_adds=sum(w.data.shape[:-2].numel() * w.multiply_adds for w in parts),
        launches=len(parts),
    )


def split_footprint(
    heads: int, dim: int, segment_keys: int, ratio: int = 1, max_keys: int | None = None
) -> Footprint:
    """Return a GPU's need for attention's partial results, with a key for `ratio` positions."""
    values = max(1 << (dim - 1).bit_length(), 16) + 4  # As the kernels pad them.
    segment_bytes = SPLIT_ROWS * heads * values * torch.float32.itemsize
    if max_keys:
        return Footprint(fixed_bytes=-(-max_keys // segment_keys) * segment_bytes)
    per_position = -(-segment_bytes // (segment_keys * ratio))
    return Footprint(split_bytes=per_position, fixed_bytes=2 * segment_bytes)
