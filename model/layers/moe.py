"""Feed-forward layers: the dense MLP, and the mixture of experts."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep.collectives.dispatch import (
    MAX_CHECKED_SUM,
    AllGatherDispatcher,
    ExpertDispatcher,
    RoutedRows,
)
from lockstep.model.batch import AttentionMetadata
from lockstep.model.evidence.fields import LayerField
from lockstep.model.evidence.tables import Evidence, with_known_answers
from lockstep.model.footprint import Footprint, buffer_footprint, gemm_footprint, products_footprint
from lockstep.model.halves import Turns
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import (
    Buffer,
    ExpertChecks,
    Experts,
    ExpertSum,
    LayerEvidence,
    PackedWeight,
    RouterOutput,
    Routing,
)
from lockstep.model.layers.parallel import ParallelLinear
from lockstep.model.layers.routed_return import RoutedReturn


@dataclass(slots=True)
class MLP:
    """A feed-forward layer, of which each rank computes some outputs of both projections."""

    ops: Kernels
    gate_up: PackedWeight
    down: ParallelLinear
    # Gives one value for each row, whose sigmoid scales the row's whole output.
    output_gate: PackedWeight | None = None

    def __call__(self, x: Tensor) -> Tensor:
        intermediate = self.ops.gate_up(x, self.gate_up)
        if self.output_gate:
            intermediate = self.ops.sigmoid_gate(intermediate, self.ops.linear(x, self.output_gate))
        return self.down(intermediate)

    def footprint(self) -> Footprint:
        intermediate = buffer_footprint("gate_up", self.gate_up.out_features, self.ops.dtype)
        intermediate += products_footprint(self.gate_up)
        intermediate += Footprint(launches=bool(self.output_gate))
        return intermediate + gemm_footprint(self.output_gate) + self.down.footprint()


@dataclass(slots=True)
class LatentProjections:
    """Takes rows into, and out of, a narrower space in which the routed experts work."""

    ops: Kernels
    into: PackedWeight
    out_of: PackedWeight

    def encode(self, x: Tensor) -> Tensor:
        return self._in_model_dtype(self.ops.linear(x, self.into, "latent in"))

    def decode(self, total: Tensor) -> Tensor:
        return self.ops.linear(self._in_model_dtype(total), self.out_of, "latent out")

    def _in_model_dtype(self, rows: Tensor) -> Tensor:
        converted = self.ops.buffer("latent", len(rows), rows.shape[1], self.ops.dtype)
        self.ops.rewrite(converted, converted.copy_, rows)
        return converted

    def footprint(self) -> Footprint:
        own = buffer_footprint("latent", self.out_of.in_features, self.ops.dtype)
        own += gemm_footprint(self.into, "latent in")
        return own + gemm_footprint(self.out_of, "latent out")


@dataclass(slots=True)
class MoE:
    """A mixture of experts. A rank routes its group's rows, and computes the experts it holds."""

    ops: Kernels
    dispatcher: ExpertDispatcher
    router: PackedWeight
    routing: Routing
    experts: Experts
    shared: MLP | None = None  # The shared experts, through which every row goes.
    latent: LatentProjections | None = None
    evidence: LayerEvidence | None = None  # A drafter's layers leave none.
    # That of the attention group's own rows. With one group it is `evidence`.
    group_evidence: LayerEvidence | None = None
    routed_return: RoutedReturn | None = None  # Only between attention groups.
    routed: Tensor | None = None  # If set, it gets the expert ids of all groups' rows.

    def __post_init__(self) -> None:
        self.experts = replace(self.experts, num_placed=len(self.dispatcher.placement))

    def __call__(
        self, x: Tensor, metadata: AttentionMetadata, residual: Tensor
    ) -> Turns[ExpertSum]:
        """Return the output for `x`, which is the norm of `residual`."""
        ops, positions, group = self.ops, metadata.positions, self.dispatcher.group
        is_half = metadata.is_half
        logits = ops.linear(x, self.router)
        router = RouterOutput(logits, *ops.route(logits, metadata, self.routing))
        inputs = self.latent.encode(x) if self.latent else x
        with group.overlapped(is_half):
            rows = RoutedRows(inputs, router.ids, router.weights, positions)
            arrival = self.dispatcher.dispatch(rows)
            yield
        rows = arrival()
        del arrival  # It holds the rows as they were packed.
        if self.routed is not None:
            first = group.attention_groups.num_groups * metadata.first_row
            ops.call(self.routed.narrow(0, first, len(rows.hidden)).copy_, rows.expert_ids)
        # The sum makes the ranks equal again, so what goes into it has to be hashed.
        if self.group_evidence and self.group_evidence is not self.evidence:
            ops.evidence.fingerprint(self.group_evidence, positions, residual, inputs, router)
            # For the rows of all groups, positions stand in for the residual and the logits.
            residual = logits = rows.positions.view(torch.float32)[:, None]
        send_back = self.routed_return if metadata.routed_return else None
        # The shared experts run while the routed ones' outputs travel.
        with group.overlapped(is_half or self.shared is not None):
            if send_back:
                outputs = self._outputs(rows, residual, logits)
                in_flight = send_back.send(outputs, rows.expert_ids, self.experts)
            else:
                total = self.dispatcher.combine(self._partial_sums(rows, residual, logits))
            shared = self.shared(x) if self.shared else None
            yield
        received = self.group_evidence
        if send_back:
            total, received = send_back.add_up(in_flight, router, self.experts), None
        if self.latent:
            total = self.latent.decode(ops.settle(ExpertSum(total, None, positions, received)))
            received = None
        return ExpertSum(total, shared, positions, received)

    def _outputs(self, rows: RoutedRows, residual: Tensor, logits: Tensor) -> Tensor:
        assert self.evidence
        hidden, ids, weights, positions = rows
        outputs = self.ops.expert_outputs(hidden, ids, self.experts)
        router = RouterOutput(logits, ids, weights)
        self.ops.evidence.fingerprint(self.evidence, positions, residual, hidden, router)
        return outputs

    def _partial_sums(self, rows: RoutedRows, residual: Tensor, logits: Tensor) -> Tensor:
        arguments = rows.hidden, rows.expert_ids, rows.routing_weights, self.experts
        if not self.evidence:
            return self.ops.experts(*arguments)
        limit = MAX_CHECKED_SUM / self.dispatcher.group.world_size
        checks = ExpertChecks(self.evidence, rows.positions, residual, logits, limit)
        return self.ops.checked_experts(*arguments, checks)

    def start_checks(self, layer: int, of_all: Evidence, of_group: Evidence) -> None:
        """Leave evidence from now on, and run each of this rank's experts to record its answers."""
        ops, shard, top_k = self.ops, self.experts.shard, self.routing.top_k
        evidence, group_evidence = of_all.by_layer[layer], of_group.by_layer[layer]
        wrong = evidence.wrong_experts[shard.start : shard.stop]
        gate_up, down = (
            with_known_answers(weight, ops, wrong, of_all.alarm(layer, LayerField.WRONG_ANSWER))
            for weight in (self.experts.gate_up, self.experts.down)
        )
        self.experts = replace(self.experts, gate_up=gate_up, down=down)
        self.evidence, self.group_evidence = evidence, group_evidence
        if group_evidence is not evidence:
            self.routed_return = RoutedReturn(ops, self.dispatcher.group, layer, evidence)
        x = torch.zeros(1, self.experts.hidden_size, dtype=ops.dtype, device=ops.device)
        routing_weights = torch.zeros(1, top_k, device=ops.device)
        for first in shard[::top_k]:  # Ids past the shard's end are skipped.
            ids = torch.arange(first, first + top_k, dtype=torch.int32, device=ops.device)
            ops.experts(x, ids[None], routing_weights, self.experts)

    def footprint(self) -> Footprint:
        top_k, experts = self.routing.top_k, self.experts
        own = Footprint(
            top_k=top_k,
            expert_intermediate_size=experts.intermediate_size,
            expert_width=experts.hidden_size,
            expert_multiply_adds=experts.gate_up.multiply_adds + experts.down.multiply_adds,
            launches=4,
        )
        own += gemm_footprint(self.router)
        own += buffer_footprint("route", top_k, torch.int32)
        own += buffer_footprint("route", top_k, torch.float32)
        hidden_size = self.experts.hidden_size
        sums = frozenset({Buffer("experts", hidden_size, torch.float64)})
        shapes = AllGatherDispatcher.buffers(hidden_size, top_k, self.ops.dtype)
        own += Footprint(buffers=sums, dispatch_buffers=sums | {Buffer(*each) for each in shapes})
        return sum((part.footprint() for part in (self.shared, self.latent) if part), own)
