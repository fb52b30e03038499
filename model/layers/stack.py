"""The layers that families are put together from."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from collectives.expert_placement import rows_by_rank, share
from collectives.group import Group
from model.batch import Rows
from model.footprint import Footprint, buffer, product
from model.kernels.reference.mla import Connection
from model.kernels.reference.ops import Kernels
from model.kernels.types import Experts, Matrix, Norm, Routing
from model.layers.attention import Mixer

Taps = dict[int, Tensor] | None


@dataclass(slots=True)
class MLP:
    ops: Kernels
    gate_up: Matrix
    down: Matrix
    gate: Matrix | None = None  # To one value, whose sigmoid scales the whole output.

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        inner = self.ops.gated(x, self.gate_up)
        if self.gate:
            inner = self.ops.gate(inner, self.ops.linear(x, self.gate))
        return self.ops.linear(inner, self.down)

    def footprint(self) -> Footprint:
        inner = buffer("gated", self.gate_up.outputs, self.ops.dtype)
        return inner + product(self.gate) + product(self.down)


@dataclass(slots=True)
class MoE:
    ops: Kernels
    group: Group
    router: Matrix
    routing: Routing
    experts: Experts
    shared: MLP | None = None
    order: list[int] | None = None  # The experts as they are shared out, if not by number.

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        ids, shares = self.ops.route(self.ops.linear(x, self.router), rows, self.routing)
        total = self.ops.experts(x, ids, shares, self.experts)
        self.ops.call(self.group.sum, total)
        if self.shared:
            self.ops.call(total.add_, self.shared(x, rows))
        return total

    def rows_by_rank(self, load: list[int]) -> list[int]:
        return rows_by_rank(load, self.order, self.group.world)

    def footprint(self) -> Footprint:
        top_k = self.routing.top_k
        own = Footprint(choices=top_k, inner=self.experts.inner) + product(self.router)
        own += buffer("route", top_k, torch.int32) + buffer("route", top_k, torch.float32)
        own += buffer("experts", self.experts.width, torch.float64)
        return own + self.shared.footprint() if self.shared else own


@dataclass(slots=True)
class Layer:
    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: MLP | MoE
    skips_mixer: bool = False


@dataclass
class Stack:
    """Pre-norm residual layers and their final norm."""

    ops: Kernels
    layers: list[Layer]
    norm: Norm
    residual_scale: float = 1.0

    def __call__(self, stream: Tensor, rows: Rows, taps: Taps = None) -> Tensor:
        """Adds each layer's output to `stream`, in place, and returns the hidden rows.

        `taps` gets the stream as it is after each layer that it names, which is not the last.
        """
        if self._repeatable and not taps:
            return self.ops.repeated(self, self._run, stream, rows)
        return self._run(stream, rows, taps)

    @cached_property
    def _repeatable(self) -> bool:
        return all(layer.skips_mixer or layer.mixer.repeatable for layer in self.layers)

    def _run(self, stream: Tensor, rows: Rows, taps: Taps = None) -> Tensor:
        add_norm, scale, delta = self.ops.add_norm, self.residual_scale, None
        for before, layer in enumerate(self.layers, -1):
            x = add_norm(stream, delta, scale, layer.mixer_norm)
            if taps and before in taps:
                taps[before] = stream.to(self.ops.dtype, copy=True)
            delta = None if layer.skips_mixer else layer.mixer(x, rows)
            delta = layer.mlp(add_norm(stream, delta, scale, layer.mlp_norm), rows)
        return add_norm(stream, delta, scale, self.norm)

    def first_mixer(self, stream: Tensor, rows: Rows) -> None:
        """Go only as far as the first layer's cache needs."""
        layer = self.layers[0]
        layer.mixer(self.ops.add_norm(stream, None, 0.0, layer.mixer_norm), rows)

    def footprint(self) -> Footprint:
        parts = (part for layer in self.layers for part in (layer.mixer, layer.mlp))
        return sum((part.footprint() for part in parts), self._own_footprint())

    def _own_footprint(self) -> Footprint:
        return buffer("add_norm", len(self.norm.weight), self.ops.dtype)


@dataclass
class ConnectedStack(Stack):
    """Layers that read from several residual streams, and write to them all."""

    connections: list[Connection] = field(default_factory=list)  # Before each norm, in order.

    def __call__(self, stream: Tensor, rows: Rows, taps: Taps = None) -> Tensor:
        assert not taps
        ops, connections, delta = self.ops, iter(self.connections), None
        x, mix = self._buffers(len(stream))
        for layer in self.layers:
            ops.latent.connect(x, stream, delta, mix, next(connections), layer.mixer_norm)
            delta = layer.mixer(x, rows)
            ops.latent.connect(x, stream, delta, mix, next(connections), layer.mlp_norm)
            delta = layer.mlp(x, rows)
        ops.latent.connect(x, stream, delta, mix, next(connections), self.norm)
        return x

    def first_mixer(self, stream: Tensor, rows: Rows) -> None:
        (x, mix), layer = self._buffers(len(stream)), self.layers[0]
        self.ops.latent.connect(x, stream, None, mix, self.connections[0], layer.mixer_norm)
        layer.mixer(x, rows)

    def _buffers(self, rows: int) -> tuple[Tensor, Tensor]:
        x = self.ops.buffer("connect", rows, len(self.norm.weight), self.ops.dtype)
        return x, self.ops.buffer("mix", rows, self._mixed, torch.float32)

    @property
    def _mixed(self) -> int:
        return self.connections[0].streams * (self.connections[0].streams + 1)

    def _own_footprint(self) -> Footprint:
        own = buffer("connect", len(self.norm.weight), self.ops.dtype)
        return own + buffer("mix", self._mixed, torch.float32)


@dataclass(slots=True)
class Embedding:
    table: Tensor
    scale: float = 1.0
    streams: int = 1

    def __call__(self, tokens: Tensor) -> Tensor:
        rows = self.table.index_select(0, tokens).float().mul_(self.scale)
        return rows.repeat(1, self.streams) if self.streams > 1 else rows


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
