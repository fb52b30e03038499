"""Weights, caches and settings of DeepSeek's operations, in the form that the kernels take."""

from dataclasses import dataclass

from torch import Tensor

from model.kernels.types import Norm

ALL_ENTRIES = 2**31 - 1
# These bound a card's working memory: the indexer's scores that exist at once, and the rows up to
# which attention shares a row's keys out between programs.
INDEX_SCORES = 1 << 25
SPLIT_ROWS = 4


@dataclass(frozen=True, slots=True)
class RoPE:
    """Rotary embedding of a head's last values: of neighbours if `paired`, else of two halves."""

    frequencies: Tensor
    magnitude: float
    interleaved: bool = True


@dataclass(frozen=True, slots=True)
class PagedEntries:
    """An entry for every `ratio` positions, in the block that holds the last of them."""

    entries: Tensor  # [(blocks + 1) * entries in a block, dim]
    ratio: int
    block_size: int
    positions: int  # The most that a sequence has.


@dataclass(frozen=True, slots=True)
class Window:
    fresh: Tensor  # [rows, dim], of this step
    rings: Tensor  # [states, size, dim]: position p is at p mod size


@dataclass(frozen=True, slots=True)
class Compressor:
    """An input row is values, then their scores. If those are twice as wide as an entry, it pools
    the first halves of the group before with the second halves of its own."""

    bias: Tensor  # [ratio, values]
    norm: Norm
    turn: RoPE


@dataclass(frozen=True, slots=True)
class HyperConnection:
    """Reads one row from n streams. Unless it has only n outputs, it also sets how the next
    layer's output and the streams will be mixed into the new streams."""

    num_residuals: int
    projection: Tensor  # [n or 2n + n * n, n * width]
    base: Tensor
    scales: Tensor  # For reading, for writing, and for mixing.
    sinkhorn_iterations: int
    eps: float
