"""Weights, caches and settings, in the form that the kernels take."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Matrix:
    data: Tensor  # In the back end's own layout.
    outputs: int
    inputs: int
    bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Experts:
    gate_up: Tensor  # [held, ...], each in the layout of a gated matrix.
    down: Tensor
    held: range
    width: int
    inner: int


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class Routing:
    """Without `bias`: a softmax over the top logits. With it: sigmoid scores, chosen by score +
    bias from the `kept_groups` groups whose two best experts are strongest."""

    top_k: int
    bias: Tensor | None = None
    groups: int = 1
    kept_groups: int = 1
    normalize: bool = True
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class Heads:
    queries: int
    kv: int
    dim: int
    rotary_dim: int
    rope_theta: float
    scale: float


@dataclass(frozen=True, slots=True)
class KVCache:
    """The last block holds the padding slot. Order within a block and head is the back end's."""

    keys: Tensor  # [blocks + 1, kv heads, block_size, dim]
    values: Tensor
    rotary: Tensor  # [positions, rotary_dim]: cosines, then sines.
    block_size: int
