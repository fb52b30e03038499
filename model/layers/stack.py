"""A stack of decoder layers, with one residual stream or with hyper-connections."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata
from lockstep.model.footprint import Footprint, buffer_footprint
from lockstep.model.halves import Turns, run_alone
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.mla_types import HyperConnection
from lockstep.model.kernels.types import Alarm, ExpertSum, Norm
from lockstep.model.layers.base import Mixer
from lockstep.model.layers.moe import MLP, MoE

MAX_RESIDUALS = 8  # Mirrored in csrc/hyper_connections.h.

# Auxiliary hidden states: the residual after some of the layers, by layer index.
AuxStates = dict[int, Tensor] | None


@dataclass(slots=True)
class Layer:
    """A decoder layer: attention or a recurrent layer, then an MLP or experts.

    In Nemotron-H, and in a self-speculative pass, a layer may have only one of the two.
    """

    mixer_norm: Norm  # A layer that has only one half has its norm in both fields.
    mixer: Mixer | None
    mlp_norm: Norm
    mlp: MLP | MoE | None
    alarm: Alarm | None = None  # For its buffers. A drafter's layers have none.

    def feed_forward(
        self, x: Tensor, metadata: AttentionMetadata, residual: Tensor
    ) -> Turns[Tensor | ExpertSum]:
        assert self.mlp
        if not isinstance(self.mlp, MoE):
            return self.mlp(x)
        return (yield from self.mlp(x, metadata, residual))


@dataclass
class Stack:
    """Pre-norm residual layers and their final norm."""

    ops: Kernels
    layers: list[Layer]
    norm: Norm
    residual_scale: float = 1.0
    # Only with hyper-connections: one for each norm, in the order in which the norms are applied.
    connections: list[HyperConnection] = field(default_factory=list)

    def __call__(
        self, residual: Tensor, metadata: AttentionMetadata, aux: AuxStates = None
    ) -> Tensor:
        """Add each layer's output to `residual` in place, and return the final hidden states.

        For each layer that is a key of `aux`, the residual after that layer is stored there. The
        last layer cannot be one of them.
        """
        if not aux and not metadata.routed_return:
            return self.ops.run_recorded(self, self._run, residual, metadata)
        return self._run(residual, metadata, aux)

    def _run(self, residual: Tensor, metadata: AttentionMetadata, aux: AuxStates = None) -> Tensor:
        return run_alone(self.turns(residual, metadata, aux))

    def turns(self, residual: Tensor, metadata: AttentionMetadata, aux: AuxStates) -> Turns[Tensor]:
        """Do what a call does, but give way at each dispatch and each combine."""
        delta: Tensor | ExpertSum | None = None
        for previous, layer in enumerate(self.layers, -1):
            if layer.alarm:
                self.ops.guards.report_to(layer.alarm)
            # Adding the previous layer's output is fused with this layer's norm.
            first_norm = layer.mixer_norm if layer.mixer else layer.mlp_norm
            x = self._add_norm(residual, delta, first_norm)
            if aux and previous in aux:
                aux[previous] = residual.to(self.ops.dtype, copy=True)
            if layer.mixer:
                delta = layer.mixer(x, metadata)
            if layer.mixer and layer.mlp:
                x = self._add_norm(residual, delta, layer.mlp_norm)
            if layer.mlp:
                delta = yield from layer.feed_forward(x, metadata, residual)
        return self._add_norm(residual, delta, self.norm)

    def _add_norm(self, residual: Tensor, delta: Tensor | ExpertSum | None, norm: Norm) -> Tensor:
        if isinstance(delta, ExpertSum):
            return self.ops.settle_and_norm(residual, delta, self.residual_scale, norm)
        return self.ops.add_norm(residual, delta, self.residual_scale, norm)

    def run_first_mixer(self, residual: Tensor, metadata: AttentionMetadata) -> None:
        """Run only as much as it takes to update the first layer's cache."""
        layer = self.layers[0]
        assert layer.mixer
        layer.mixer(self.ops.add_norm(residual, None, 0.0, layer.mixer_norm), metadata)

    def footprint(self) -> Footprint:
        parts = [part for layer in self.layers for part in (layer.mixer, layer.mlp) if part]
        norms = self._own_footprint() + Footprint(launches=len(parts) + 1)
        return sum((part.footprint() for part in parts), norms)

    def _own_footprint(self) -> Footprint:
        return buffer_footprint("add_norm", len(self.norm.weight), self.ops.dtype)


@dataclass
class HyperConnectedStack(Stack):
    """Layers joined by hyper-connections: each reads from and writes to several residuals."""

    def turns(self, residual: Tensor, metadata: AttentionMetadata, aux: AuxStates) -> Turns[Tensor]:
        assert not aux
        ops, connections, delta = self.ops, iter(self.connections), None
        x, mix = self._buffers(len(residual))
        for layer in self.layers:
            assert layer.mixer
            if layer.alarm:
                ops.guards.report_to(layer.alarm)
            ops.mla.hyper_connect(x, residual, delta, mix, next(connections), layer.mixer_norm)
            delta = layer.mixer(x, metadata)
            ops.mla.hyper_connect(x, residual, delta, mix, next(connections), layer.mlp_norm)
            output = yield from layer.feed_forward(x, metadata, residual)
            delta = ops.settle(output) if isinstance(output, ExpertSum) else output
        ops.mla.hyper_connect(x, residual, delta, mix, next(connections), self.norm)
        return x

    def run_first_mixer(self, residual: Tensor, metadata: AttentionMetadata) -> None:
        (x, mix), layer = self._buffers(len(residual)), self.layers[0]
        assert layer.mixer
        self.ops.mla.hyper_connect(x, residual, None, mix, self.connections[0], layer.mixer_norm)
        layer.mixer(x, metadata)

    def _buffers(self, rows: int) -> tuple[Tensor, Tensor]:
        x = self.ops.buffer("connect", rows, len(self.norm.weight), self.ops.dtype)
        return x, self.ops.buffer("mix", rows, self._mix_size, torch.float32)

    @property
    def _mix_size(self) -> int:
        """For n residuals, a row has n weights for the layer's output and n * n to mix them."""
        return self.connections[0].num_residuals * (self.connections[0].num_residuals + 1)

    def _own_footprint(self) -> Footprint:
        own = buffer_footprint("connect", len(self.norm.weight), self.ops.dtype)
        return own + buffer_footprint("mix", self._mix_size, torch.float32)
