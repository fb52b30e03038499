"""Weights, caches and settings, in the form that the kernels take."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.model.quantization.formats import PLAIN, WeightFormat

# A known answer covers this many outputs: a panel on a CPU, and a tile of columns on a GPU.
ANSWER_TILE = 64
# A recurrent layer's scan works in chunks of this many positions. Mirrored in recurrent_rows.h.
SCAN_CHUNK = 16
# On a GPU, attention merges segments of this many keys. It keeps the partial results of as many
# segments as SPLIT_ROWS rows of the longest context have.
SEGMENT_KEYS, SPLIT_ROWS = 256, 16
# The most partial sums that a GPU's GEMM keeps, when its programs share the inputs.
SPLIT_GEMM_BYTES = 32 << 20
ROW_SUMS = 3  # The float32 values that a checked GEMM keeps for each row and tile, at most.
SUM_BYTES = 4  # Of one sum beside a cache or a state.
# A recurrent layer's h has room for a sum of every so many columns. Mirrored in state_tiles.h.
SUMMED_COLUMNS = 8
# A row of a shard travels behind this many bytes, which hold its checksum. Mirrored in shards.h.
SHARD_HEADER = 16


class Buffer(NamedTuple):
    """Identifies the reusable output buffer of one operation, for rows of one width and dtype."""

    operation: str
    width: int
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize


ANY_MATRIX, CHEAP_RESULT = -1, -2


class AlarmWord(enum.IntEnum):
    """The values in `Alarm.words`. csrc/alarm.h mirrors them."""

    CODE = 0  # What is written for a wrong row.
    STRIDE = 1  # Of `Alarm.rows`.
    RECOMPUTED = 2  # How many doubtful rows, or heads of rows, have been computed again.
    # A glitch flips these bits in one float32 result, before its check and not when it is computed
    # again. It is data and not a branch, so that graphs and replayed calls apply a drill's too.
    GLITCH_BITS = 3
    # Or ANY_MATRIX. In attention, head h has the scores 2 * h and the weighted sum 2 * h + 1.
    # With CHEAP_RESULT, the native kernels count GLITCH_ROW down at each piece of work that they do
    # twice, and strike the piece that takes it below 0.
    GLITCH_MATRIX = 4
    GLITCH_ROW = 5
    GLITCH_COLUMN = 6


@dataclass(frozen=True, slots=True)
class Alarm:
    """Where the kernels of one matrix, or of one mixer, report the rows that went wrong."""

    rows: Tensor  # [rows, 1] of int64, with any stride.
    words: Tensor  # [AlarmWord] of int64

    @classmethod
    def at(cls, rows: Tensor, code: int) -> "Alarm":
        words = [code, rows.stride(0)] + [0] * (len(AlarmWord) - AlarmWord.RECOMPUTED)
        return cls(rows, torch.tensor(words).to(rows.device))


@dataclass(frozen=True, slots=True)
class KnownAnswers:
    """What a weight gave when it was loaded. Every GEMM with that weight checks it again.

    A row's bits do not depend on its batch, so a fixed probe row that runs beside the real rows
    must always give the same float32 sums. That tests the stored values and the arithmetic, with
    no second copy and no tolerance. A checksum of the bytes tests only the stored values, but
    costs less where arithmetic is the limit. Each back end says which of the two it uses.

    Neither sees one wrong result. But a row's results must add up to its product with
    `output_sums`, up to rounding. A row that does not is computed again, and other bits the second
    time are a fault.
    """

    # [matrices, tiles of ANSWER_TILE outputs, 2] of int64: the checksum, and the hash of the
    # probe's sums. Both are odd. A GEMM that finds a 0 records its own answer there.
    answers: Tensor
    probe: Tensor  # [in_features], in the model's dtype
    wrong: Tensor  # Of int64: one value, or one for each expert. A miss writes 1 there.
    # [matrices, in_features] of float32: each matrix summed over its outputs. These sums, and those
    # of results, subtract the odd outputs. What all logits share would otherwise swamp an error.
    output_sums: Tensor
    alarm: Alarm


@dataclass(frozen=True, slots=True)
class KnownRows:
    """A table that no GEMM reads, with a hash of each of its rows as it was loaded."""

    words: Tensor  # [rows, width] of int32
    hashes: Tensor  # [rows] of int64, all odd. A check that finds a 0 records its own there.


RowCheck = Callable[[KnownRows, Tensor, Tensor, Tensor], None]  # `EvidenceKernels.check_rows`


@dataclass(frozen=True, slots=True)
class LayerEvidence:
    """Where one layer leaves its evidence. `model/evidence/fields.py` describes the values."""

    rows: Tensor  # [rows, RowField], shared by all layers
    layer: Tensor  # [LayerField]
    wrong_experts: Tensor  # [placed experts]: this rank's shard is their `KnownAnswers.wrong`.


class RouterOutput(NamedTuple):
    logits: Tensor  # [rows, experts]
    ids: Tensor  # [rows, top_k]
    weights: Tensor  # [rows, top_k]


class ExpertChecks(NamedTuple):
    """The evidence to collect along with this rank's part of the sum over experts."""

    evidence: LayerEvidence
    # For `EvidenceKernels.fingerprint`, with the experts' own input and routing.
    positions: Tensor
    residual: Tensor
    router_logits: Tensor
    sent_limit: float  # For `EvidenceKernels.checksum`.


class ExpertSum(NamedTuple):
    """An MoE layer's output, with what is left to do before it is added to the residual."""

    total: Tensor  # Of the routed experts.
    shared: Tensor | None  # The shared experts' output.
    positions: Tensor
    received: LayerEvidence | None  # If set, the checksum of `total` is due there.


class Activation(NamedTuple):
    """What an MLP does between its projections. The default is SwiGLU.

    If it is `gated`, it gives gate * sigmoid(alpha * gate) * (up + up_offset), with the gate first
    clamped to `limit` from above, and up from both sides. Otherwise it gives relu(up) ** 2.
    """

    gated: bool = True
    limit: float = math.inf
    alpha: float = 1.0
    up_offset: float = 0.0


SWIGLU = Activation()
SQUARED_RELU = Activation(gated=False)


@dataclass(frozen=True, slots=True)
class PackedWeight:
    """A weight matrix on the device, in the layout of the back end that packed it."""

    # The shape is [..., rows, row size], whatever the back end's order of the values.
    data: Tensor
    out_features: int
    in_features: int
    format: WeightFormat = PLAIN
    bias: Tensor | None = None  # For experts it is [experts, rows], in the order of `data`'s rows.
    activation: Activation | None = None  # For an MLP's gate and up projections.
    # Further output features, which are stored in another format.
    next_part: "PackedWeight | None" = None
    known: KnownAnswers | None = None  # Every GEMM checks it.
    # In a rank's shard of a weight, the rows of all the whole weight's matrices. The order of sums
    # may follow from this, but not from the shard's own size.
    whole_rows: int = 0

    @property
    def num_rows(self) -> int:
        """Those of one matrix, without padding. A gate's and an up projection's both count."""
        return self.out_features * (2 if self.activation and self.activation.gated else 1)

    @property
    def multiply_adds(self) -> int:
        return self.num_rows * self.in_features

    @property
    def total_out_features(self) -> int:
        return self.out_features + (self.next_part.total_out_features if self.next_part else 0)


@dataclass(frozen=True, slots=True)
class Experts:
    """The weights of the routed experts in `shard`, which are those that this rank holds.

    The data of `gate_up` and `down` has a leading dimension for those experts.
    """

    gate_up: PackedWeight
    down: PackedWeight
    shard: range
    num_placed: int  # On all ranks together. It tells how many rows an expert usually gets.

    @property
    def hidden_size(self) -> int:
        return self.down.out_features

    @property
    def intermediate_size(self) -> int:
        return self.down.in_features


@dataclass(frozen=True, slots=True)
class Norm:
    """The parameters of an RMS norm."""

    weight: Tensor
    eps: float
    # This makes it a LayerNorm, which first subtracts the mean. Only `MLAKernels` take one.
    bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Routing:
    """How a router's logits become expert ids and routing weights.

    With neither `bias` nor `hash_table`, a row takes the top-k of a softmax. Otherwise the scores
    are sigmoids, or square roots of softplus if `sqrt_softplus` is set. A `hash_table` fixes each
    token's experts. With `bias`, the experts are the top-k by score + bias, within the
    `top_k_groups` groups whose two best experts score highest.
    """

    top_k: int
    bias: Tensor | None = None
    num_groups: int = 1
    top_k_groups: int = 1
    normalize: bool = True
    scale: float = 1.0
    sqrt_softplus: bool = False
    hash_table: Tensor | None = None  # [vocabulary, top_k]
    # [experts] of int64. Routing adds to it the number of rows that choose each expert.
    expert_load: Tensor | None = None
    # [experts, columns] of int32: where each expert's copies are in the placement. In place of an
    # id, routing returns the value in the column (token + position) % columns.
    expert_map: Tensor | None = None

    @property
    def map_columns(self) -> int:
        return 1 if self.expert_map is None else self.expert_map.shape[1]


class Rotary(NamedTuple):
    """RoPE's frequencies, on the host. A layer without RoPE has none."""

    frequencies: tuple[float, ...] = ()
    magnitude: float = 1.0  # YaRN scales the cosines and sines.


class RowScale(NamedTuple):
    """A factor for a row: `base` + `growth` * ln(1 + its position // `period`)."""

    base: float
    growth: float = 0.0
    period: int = 1


@dataclass(frozen=True, slots=True)
class AttentionConfig:
    """The shape and settings of a grouped-query attention layer."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary: Rotary
    scale: float
    window: int = 0  # If set, a row sees only this many positions, its own included.

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.rotary.frequencies)


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's paged KV cache.

    The extra last block takes the writes of padding rows. Each back end chooses its own order of
    the values within one block and head.
    """

    keys: Tensor  # [blocks + 1, kv heads, block_size, head_dim]
    values: Tensor
    rotary: Tensor  # [positions, rotary_dim]: cosines, then sines.
    block_size: int
    # The cache holds keys and values divided by these, to bring them into FP8's range.
    key_scale: float = 1.0
    value_scale: float = 1.0
    # [blocks + 1, kv heads, block_size] of int32: a sum of each token's key, value and position,
    # taken as they are written. Attention adds up what it reads. Each back end has its own sum.
    sums: Tensor | None = None


@dataclass(frozen=True, slots=True)
class RecurrentWeights:
    """The weights of a recurrent layer: Mamba-2 if it has `skip`, or else the gated delta rule.

    An input row holds queries, keys, values, each head's time step, and for the delta rule each
    head's update rate. Anything after those is ignored. The delta rule may instead have a time step
    for each channel of a head's key, and then has as many key heads as heads.
    """

    key_heads: int
    key_dim: int
    heads: int
    value_dim: int
    conv_weight: Tensor  # [kernel size, channels], oldest input first
    conv_bias: Tensor | None
    log_decay: Tensor  # [decays], for a time step of 1
    step_bias: Tensor
    skip: Tensor | None
    # A decay's logarithm is log_decay * softplus(step), or if this is not 0, it is this times
    # sigmoid(-log_decay * step).
    min_log_decay: float = 0.0

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        return self.key_heads, self.key_dim, self.heads, self.value_dim, self.decays

    @property
    def decays(self) -> int:
        """The number of a row's decays: one for each head, or for each channel of its key."""
        return self.log_decay.shape[0]

    @property
    def keys_size(self) -> int:
        """The size of a row's keys, over all key heads, and so of its queries."""
        return self.key_heads * self.key_dim

    @property
    def values_size(self) -> int:
        """The size of a row's values, over all heads, and so of the scan's output."""
        return self.heads * self.value_dim

    @property
    def conv_out_size(self) -> int:
        """The size of a row of the convolution's output, with its decays and rates."""
        return self.conv_weight.shape[1] + self.decays + self.heads

    @property
    def chunk_row_size(self) -> int:
        """The size of a row of the open chunk: the convolution's output without its queries."""
        return self.conv_out_size - self.keys_size

    @property
    def key_products_size(self) -> int:
        """The number of products of a row's queries and keys with the keys of its chunk."""
        return 2 * self.key_heads * SCAN_CHUNK


class StateSums(NamedTuple):
    """The sums of a `RecurrentState`'s tensors, as int32. They start at 0, as those do."""

    conv_state: Tensor  # [states, tiles of key_dim channels]
    h: Tensor  # [states, heads, tiles of SUMMED_COLUMNS], of which a back end may use fewer
    open_chunk: Tensor  # [states, SCAN_CHUNK]
    fp32_buffers: Tensor | None


@dataclass(frozen=True, slots=True)
class RecurrentState:
    """One recurrent layer's pool of states. Each back end orders a head's values its own way."""

    conv_state: Tensor  # [states, kernel size, channels]: the convolution's last inputs
    # [states, heads, key_dim, value_dim], in float32 or float16: h at the last chunk's end.
    h: Tensor
    # [states, SCAN_CHUNK, chunk row size]: the rows since then, each at its position in the chunk.
    # The others are stale. A back end may keep a row's updates in place of its values.
    open_chunk: Tensor
    # [2, heads, key_dim, value_dim]. If `h` is float16, these carry a prompt's h from step to
    # step without rounding.
    fp32_buffers: Tensor | None
    sums: StateSums | None = None


@cache
def shard_bounds(columns: tuple[range, ...], device: torch.device) -> Tensor:
    """Return each shard's first column and its width, as int32 that never move."""
    return torch.tensor([(each.start, len(each)) for each in columns], dtype=torch.int32).to(device)
