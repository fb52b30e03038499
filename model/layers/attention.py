"""The layers that carry something from token to token. Each kind keeps its own state."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from model.batch import Rows, Scan
from model.footprint import Footprint, buffer, product
from model.kernels.reference.ops import Kernels
from model.kernels.types import Buffer, Heads, KVCache, Matrix, Norm, Recurrence, States
from model.layers.rotary import rotary_table

# Vector loads may run this many values past the last block.
CACHE_SLACK = 64
STAGES = 2


@dataclass(frozen=True)
class Pools:
    """How much of each kind of state to make room for."""

    blocks: int
    block_size: int
    positions: int
    states: int = 0
    h_dtype: torch.dtype = torch.float32
    replay_rows: int = 0


class Mixer(ABC):
    repeatable: ClassVar[bool] = False  # See `Kernels.repeated`.

    @abstractmethod
    def __call__(self, x: Tensor, rows: Rows) -> Tensor: ...

    @abstractmethod
    def footprint(self) -> Footprint: ...

    @abstractmethod
    def allocate(self, pools: Pools) -> None: ...

    @abstractmethod
    def commit(self, scan: Scan) -> None:
        """Leave each sequence's state as it was after its last accepted row."""

    @abstractmethod
    def disturb(self, block: int, state: int) -> None:
        """Corrupt what is kept in that block or that state, for a drill."""


@dataclass
class Attention(Mixer):
    repeatable = True

    ops: Kernels
    heads: Heads
    qkv: Matrix
    out: Matrix
    norms: tuple[Norm, Norm] | None
    gate: Matrix | None = None
    cache: KVCache = field(init=False)

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        ops = self.ops
        mixed = ops.attention(ops.linear(x, self.qkv), rows, self.heads, self.norms, self.cache)
        if self.gate:
            mixed = ops.gate(mixed, ops.linear(x, self.gate))
        return ops.linear(mixed, self.out)

    def footprint(self) -> Footprint:
        heads, dtype = self.heads, self.ops.dtype
        own = Footprint(
            token_bytes=2 * heads.kv * heads.dim * dtype.itemsize,
            slack_bytes=CACHE_SLACK * dtype.itemsize,
            rotary_dim=heads.rotary_dim,
            card_bytes=self.out.inputs * dtype.itemsize,
            # A small step keeps a partial result for each 256 keys of each of its 16 rows.
            split_bytes=self.out.inputs // 3,
        )
        own += buffer("attention", self.out.inputs, dtype)
        return own + product(self.qkv) + product(self.gate) + product(self.out)

    def allocate(self, pools: Pools) -> None:
        """Nothing is written, so on the host a block costs memory only once it is used."""
        heads, ops = self.heads, self.ops
        shape = torch.Size((2, pools.blocks + 1, heads.kv, pools.block_size, heads.dim))
        storage = torch.empty(shape.numel() + CACHE_SLACK, dtype=ops.dtype, device=ops.device)
        keys, values = storage[: shape.numel()].view(shape)
        rotary = rotary_table(heads.rotary, pools.positions, ops.device)
        self.cache = KVCache(keys, values, rotary, pools.block_size)

    def commit(self, scan: Scan) -> None:
        """Nothing attends to a rejected row, and the next step overwrites it."""

    def disturb(self, block: int, state: int) -> None:
        self.cache.keys[block].neg_()
        self.cache.values[block].neg_()


@dataclass
class Recurrent(Mixer):
    """A gated delta net, or Mamba-2."""

    ops: Kernels
    projection: Matrix  # To the recurrence's inputs, and then the output's gate.
    recurrence: Recurrence
    norm: Norm
    norm_size: int
    out: Matrix
    states: States = field(init=False)
    drafted: Tensor = field(init=False)  # The drafts' projected rows, for a replay.

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        assert rows.scan
        ops, layer = self.ops, self.recurrence
        projected = ops.linear(x, self.projection)
        if rows.replayed is not None:
            torch.index_select(projected, 0, rows.replayed, out=self.drafted[: len(rows.replayed)])
        y = ops.recur(projected, rows.scan, layer, self.states)
        y = ops.gated_norm(y, projected, self.norm, self.norm_size, layer.skip is not None)
        return ops.linear(y, self.out)

    def footprint(self) -> Footprint:
        layer = self.recurrence
        scanned = {"convolve": layer.mixed, "recur": layer.values}
        own = Footprint(
            recurrent_layers=1,
            h_values=layer.values * layer.key_dim,
            window_bytes=layer.taps.nbytes,
            replay_bytes=4 * self.projection.width,
            scan_buffers=frozenset(Buffer(*each, torch.float32) for each in scanned.items()),
        )
        own += buffer("gated_norm", layer.values, self.ops.dtype)
        return own + product(self.projection) + product(self.out)

    def allocate(self, pools: Pools) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return self.ops.empty(*shape, dtype=dtype).zero_()

        layer = self.recurrence
        h = (layer.heads, layer.key_dim, layer.value_dim)
        self.states = States(
            zeros(pools.states, *layer.taps.shape),
            zeros(pools.states, *h, dtype=pools.h_dtype),
            None if pools.h_dtype is torch.float32 else zeros(STAGES, *h),
        )
        self.drafted = zeros(pools.replay_rows, self.projection.width)

    def commit(self, scan: Scan) -> None:
        self.ops.recur(self.drafted, scan, self.recurrence, self.states)

    def disturb(self, block: int, state: int) -> None:
        self.states.h[state].neg_()
