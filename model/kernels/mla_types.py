"""Weights, caches and settings of DeepSeek's operations, in the form that the kernels take."""

from dataclasses import dataclass

from torch import Tensor

from lockstep.model.kernels.types import Norm

# A limit on the number of visible entries that excludes none.
ALL_ENTRIES = 2**31 - 1
# The most indexer scores that exist at once on a GPU, which bounds its working memory.
INDEX_SCORES = 1 << 25
# On a GPU, latent attention merges segments of this many keys. A segment's partial results are as
# large as 230 of DeepSeek's entries, so shorter ones would cost more to write than to attend to.
LATENT_SEGMENT_KEYS = 1024
# A GPU's compressor takes this many rows at a time, so the size of a group is a multiple of it.
POOLED_ROWS = 4


@dataclass(frozen=True, slots=True)
class RoPE:
    """Rotary embedding of a head's last `2 * len(frequencies)` values.

    It pairs neighbouring values if `interleaved`, and otherwise the first half with the second.
    """

    frequencies: Tensor
    magnitude: float
    interleaved: bool = True


@dataclass(frozen=True, slots=True)
class PagedEntries:
    """A paged cache with one entry for each group of `ratio` positions.

    An entry is stored in the block that holds its group's last position.
    """

    entries: Tensor  # [(blocks + 1) * entries in a block, dim]
    ratio: int
    block_size: int
    positions: int  # The most positions that a sequence can have.
    sums: Tensor | None = None  # One for each entry, as in `KVCache`.

    def in_block(self, block: int) -> Tensor:
        size = -(-self.block_size // self.ratio)
        return self.entries.narrow(0, block * size, size)


@dataclass(frozen=True, slots=True)
class Window:
    """The entries of a sliding window: this step's rows, and ring buffers of the earlier ones.

    A position has one entry for each KV head. The query heads are divided evenly among those.
    """

    step_rows: Tensor  # [rows, kv_heads * dim]
    rings: Tensor  # [states, size, kv_heads * dim]: position p is at p mod size
    kv_heads: int = 1

    @property
    def dim(self) -> int:
        return self.rings.shape[2] // self.kv_heads


@dataclass(frozen=True, slots=True)
class Compressor:
    """The weights that pool a group of tokens into one cache entry.

    An input row holds values, and then their scores. If the values are twice as wide as an entry,
    the groups overlap: an entry pools the first halves of the previous group's rows with the second
    halves of its own.
    """

    bias: Tensor  # [ratio, values]
    norm: Norm | None = None
    rope: RoPE | None = None


@dataclass(frozen=True, slots=True)
class HyperConnection:
    """The weights that read one layer's input from n residual streams.

    With n more outputs, the projection also sets how much of that layer's output each stream gets.
    With n * n more, it sets how the old streams are mixed into the new ones. Otherwise each stream
    is kept, and `eps` is added to its share of the output.
    """

    num_residuals: int
    projection: Tensor  # [n, 2n or 2n + n * n, n * hidden size]
    base: Tensor
    scales: Tensor  # [3], of the logits for reading, for writing and for mixing the streams
    sinkhorn_iterations: int
    eps: float
    magnitude: float = 2.0  # The most of a layer's output that a stream can get.
