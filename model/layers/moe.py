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
    """A SwiGLU feed-forward layer, which every rank computes in full."""

    ops: Kernels
    gate_up: PackedWeight
    down: PackedWeight
    # Gives one value for each row, whose sigmoid scales the row's whole output.
    output_gate: PackedWeight | None = None

    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        intermediate = self.ops.swiglu(x, self.gate_up)
        if self.output_gate:
            intermediate = self.ops.sigmoid_gate(intermediate, self.ops.linear(x, self.output_gate))
        return self.ops.linear(intermediate, self.down)

    def footprint(self) -> Footprint:
        intermediate = buffer_footprint("swiglu", self.gate_up.out_features, self.ops.dtype)
        return intermediate + gemm_footprint(self.output_gate) + gemm_footprint(self.down)


@dataclass(slots=True)
class MoE:
    """A mixture of experts. Every rank routes every row, and computes only the experts it holds."""

    ops: Kernels
    dispatcher: ExpertDispatcher
    router: PackedWeight
    routing: Routing
    experts: Experts
    shared: MLP | None = None  # The shared experts, through which every row goes.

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
        own = Footprint(top_k=top_k, expert_intermediate_size=self.experts.intermediate_size)
        own += gemm_footprint(self.router)
        own += buffer_footprint("route", top_k, torch.int32)
        own += buffer_footprint("route", top_k, torch.float32)
        own += buffer_footprint("experts", self.experts.hidden_size, torch.float64)
        return own + self.shared.footprint() if self.shared else own
