"""Feed-forward layers: the dense MLP, and the mixture of experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from collectives.dispatch import ExpertDispatcher, RoutedRows
from model.batch import AttentionMetadata
from model.footprint import Footprint, buffer_footprint, gemm_footprint
from model.kernels.interface import Kernels
from model.kernels.types import Experts, PackedWeight, Routing


@dataclass(slots=True)
class MLP:
    ops: Kernels
    gate_up: PackedWeight
    down: PackedWeight
    gate: PackedWeight | None = None  # To one value, whose sigmoid scales the whole output.

    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        inner = self.ops.swiglu(x, self.gate_up)
        if self.gate:
            inner = self.ops.sigmoid_gate(inner, self.ops.linear(x, self.gate))
        return self.ops.linear(inner, self.down)

    def footprint(self) -> Footprint:
        inner = buffer_footprint("gated", self.gate_up.out_features, self.ops.dtype)
        return inner + gemm_footprint(self.gate) + gemm_footprint(self.down)


@dataclass(slots=True)
class MoE:
    ops: Kernels
    dispatcher: ExpertDispatcher
    router: PackedWeight
    routing: Routing
    experts: Experts
    shared: MLP | None = None

    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        router_logits = self.ops.linear(x, self.router)
        routed = RoutedRows(x, *self.ops.route(router_logits, metadata, self.routing))
        local = self.dispatcher.dispatch(routed)
        total = self.dispatcher.combine(self.ops.experts(*local, self.experts))
        if self.shared:
            self.ops.call(total.add_, self.shared(x, metadata))
        return total

    def footprint(self) -> Footprint:
        top_k = self.routing.top_k
        own = Footprint(
            top_k=top_k, expert_intermediate_size=self.experts.intermediate_size
        ) + gemm_footprint(self.router)
        own += buffer_footprint("route", top_k, torch.int32) + buffer_footprint(
            "route", top_k, torch.float32
        )
        own += buffer_footprint("experts", self.experts.hidden_size, torch.float64)
        return own + self.shared.footprint() if self.shared else own
