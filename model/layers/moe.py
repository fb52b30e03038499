"""Feed-forward layers: the dense MLP, and the mixture of experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from collectives.expert_placement import rows_by_rank
from collectives.group import Group
from model.batch import Rows
from model.footprint import Footprint, buffer, product
from model.kernels.reference.ops import Kernels
from model.kernels.types import Experts, Matrix, Routing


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
