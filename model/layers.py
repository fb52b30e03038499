"""The layers that families are put together from."""

from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor

from collectives.experts import share
from collectives.group import Group
from model.batch import Rows
from model.kernels.reference import Kernels
from model.kernels.types import Experts, Heads, KVCache, Matrix, Norm, Routing

# Vector loads may run this many values past the last block.
CACHE_SLACK = 64


@lru_cache(maxsize=1)
def rotary_table(dim: int, theta: float, length: int, device: torch.device) -> Tensor:
    # The angles round to float32, as they did in training.
    frequencies = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies).double()
    return torch.cat([angles.cos(), angles.sin()], 1).float().to(device)


@dataclass(slots=True)
class Attention:
    ops: Kernels
    heads: Heads
    qkv: Matrix
    out: Matrix
    norms: tuple[Norm, Norm] | None
    cache: KVCache = field(init=False)

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        qkv = self.ops.linear(x, self.qkv)
        mixed = self.ops.attention(qkv, rows, self.heads, self.norms, self.cache)
        return self.ops.linear(mixed, self.out)

    @property
    def token_bytes(self) -> int:
        return 2 * self.heads.kv * self.heads.dim * self.ops.dtype.itemsize

    def allocate(self, blocks: int, block_size: int, positions: int) -> None:
        """Nothing is written, so on the host a block costs memory only once it is used."""
        heads, ops = self.heads, self.ops
        shape = torch.Size((2, blocks + 1, heads.kv, block_size, heads.dim))
        storage = torch.empty(shape.numel() + CACHE_SLACK, dtype=ops.dtype, device=ops.device)
        keys, values = storage[: shape.numel()].view(shape)
        rotary = rotary_table(heads.rotary_dim, heads.rope_theta, positions, ops.device)
        self.cache = KVCache(keys, values, rotary, block_size)

    def disturb(self, block: int) -> None:
        """Corrupt what is cached in one block, for a drill."""
        self.cache.keys[block].neg_()
        self.cache.values[block].neg_()


@dataclass(slots=True)
class MLP:
    ops: Kernels
    gate_up: Matrix
    down: Matrix

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        return self.ops.linear(self.ops.gated(x, self.gate_up), self.down)


@dataclass(slots=True)
class MoE:
    ops: Kernels
    group: Group
    router: Matrix
    routing: Routing
    experts: Experts
    shared: MLP | None = None

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        ids, shares = self.ops.route(self.ops.linear(x, self.router), rows, self.routing)
        total = self.group.sum(self.ops.experts(x, ids, shares, self.experts))
        return total.add_(self.shared(x, rows)) if self.shared else total


@dataclass(slots=True)
class Layer:
    mixer_norm: Norm
    mixer: Attention
    mlp_norm: Norm
    mlp: MLP | MoE


@dataclass(slots=True)
class Stack:
    """Pre-norm residual layers and their final norm."""

    ops: Kernels
    layers: list[Layer]
    norm: Norm
    residual_scale: float = 1.0

    def __call__(self, stream: Tensor, rows: Rows) -> Tensor:
        """Adds each layer's output to `stream`, in place, and returns the hidden rows."""
        add_norm, scale, delta = self.ops.add_norm, self.residual_scale, None
        for layer in self.layers:
            delta = layer.mixer(add_norm(stream, delta, scale, layer.mixer_norm), rows)
            delta = layer.mlp(add_norm(stream, delta, scale, layer.mlp_norm), rows)
        return add_norm(stream, delta, scale, self.norm)


@dataclass(slots=True)
class Embedding:
    table: Tensor
    scale: float = 1.0

    def __call__(self, tokens: Tensor) -> Tensor:
        return self.table.index_select(0, tokens).float().mul_(self.scale)


@dataclass(slots=True)
class Head:
    """The output head. Each rank scores its own share of the vocabulary."""

    ops: Kernels
    group: Group
    matrix: Matrix
    vocab_size: int
    scale: float = 1.0  # Positive, so an argmax can do without it.

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.ops.linear(hidden, self.matrix)

    def argmax(self, scores: Tensor) -> Tensor:
        keys = self.ops.best(scores, self._share(self.group.rank).start)
        return self.ops.token_of(self.group.gather(keys))

    def logits(self, scores: Tensor) -> Tensor:
        """Whole rows of logits, from each rank's scores."""
        if self.group.world == 1:
            return scores * self.scale
        widest = -(-self.vocab_size // self.group.world)
        parts = self.group.gather(torch.nn.functional.pad(scores, (0, widest - scores.shape[1])))
        whole = [part[:, : len(self._share(rank))] for rank, part in enumerate(parts)]
        return torch.cat(whole, 1).mul_(self.scale)

    def _share(self, rank: int) -> range:
        return share(self.vocab_size, rank, self.group.world)
