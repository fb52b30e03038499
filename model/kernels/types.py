"""Weights, caches and settings, in the form that the kernels take."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from model.quantization.formats import PLAIN, WeightFormat


class Buffer(NamedTuple):
    """Where an operation's results of one width go."""

    operation: str
    width: int
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class PackedWeight:
    data: Tensor  # [..., rows, a row], in the back end's own layout.
    out_features: int
    in_features: int
    format: WeightFormat = PLAIN
    bias: Tensor | None = None
    swiglu_limit: float = math.inf  # For a gated one: gate and up are held within it.
    next_part: "PackedWeight | None" = None  # More outputs, in another format.

    @property
    def total_out_features(self) -> int:
        return self.out_features + (self.next_part.total_out_features if self.next_part else 0)


@dataclass(frozen=True, slots=True)
class Experts:
    gate_up: PackedWeight  # The data of both begins with a dimension for the experts held.
    down: PackedWeight
    shard: range

    @property
    def hidden_size(self) -> int:
        return self.down.out_features

    @property
    def intermediate_size(self) -> int:
        return self.down.in_features


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class Routing:
    """With neither `bias` nor `table`: the top of a softmax.

    Otherwise scores are sigmoids or, if `rooted`, square roots of softplus. A `table` gives each
    token's experts. With `bias` they are chosen by score + bias, from the `kept_groups` groups
    whose two best experts are strongest.
    """

    top_k: int
    bias: Tensor | None = None
    num_groups: int = 1
    top_k_groups: int = 1
    normalize: bool = True
    scale: float = 1.0
    sqrt_softplus: bool = False
    hash_table: Tensor | None = None  # [vocabulary, top_k]
    expert_load: Tensor | None = None  # [experts] of int64, which counts the rows that choose each.
    expert_map: Tensor | None = None  # [experts] of int32, to give out in place of their numbers.


class Rotary(NamedTuple):
    frequencies: tuple[float, ...] = ()
    magnitude: float = 1.0  # YaRN scales the cosines and sines.


@dataclass(frozen=True, slots=True)
class AttentionConfig:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary: Rotary
    scale: float

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.rotary.frequencies)


@dataclass(frozen=True, slots=True)
class KVCache:
    """The last block holds the padding slot. Order within a block and head is the back end's."""

    keys: Tensor  # [blocks + 1, kv heads, block_size, dim]
    values: Tensor
    rotary: Tensor  # [positions, rotary_dim]: cosines, then sines.
    block_size: int


@dataclass(frozen=True, slots=True)
class RecurrentWeights:
    """With `skip` it is Mamba-2, and without it the gated delta rule.

    An input row is queries, keys, values, each head's step, and for the delta rule each head's
    rate. Whatever follows is ignored.
    """

    key_heads: int
    key_dim: int
    heads: int
    value_dim: int
    conv_weight: Tensor  # [width, channels] of the convolution, oldest input first
    conv_bias: Tensor | None
    log_decay: Tensor  # [heads], for a step of 1
    step_bias: Tensor
    skip: Tensor | None

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return self.key_heads, self.key_dim, self.heads, self.value_dim

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def mixed(self) -> int:
        """The width of a row between the convolution and the scan."""
        return self.conv_weight.shape[1] + 2 * self.heads


@dataclass(frozen=True, slots=True)
class RecurrentState:
    """Order within a head is the back end's."""

    conv_state: Tensor  # [states, width, channels]: the convolution's last inputs
    h: Tensor  # [states, heads, key_dim, value_dim], in float32 or float16
    fp32_buffers: Tensor | None  # [2, heads, key_dim, value_dim], for float16
