"""Feed-forward layers: the dense MLP, and the mixture of experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from collectives.expert_placement import rows_by_rank
from collectives.group import Group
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
    group: Group
    router: PackedWeight
    routing: Routing
    experts: Experts
    shared: MLP | None = None
    order: list[int] | None = None  # The experts as they are shared out, if not by number.

    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        ids, routing_weights = self.ops.route(
            self.ops.linear(x, self.router), metadata, self.routing
        )
        total = self.ops.experts(x, ids, routing_weights, self.experts)
        self.ops.call(self.group.all_reduce, total)
        if self.shared:
            self.ops.call(total.add_, self.shared(x, metadata))
        return total

    def rows_by_rank(self, load: list[int]) -> list[int]:
        return rows_by_rank(load, self.order, self.group.world_size)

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
