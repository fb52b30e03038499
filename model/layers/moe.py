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
from lockstep.model.evidence.tables import with_known_answers
from lockstep.model.footprint import Footprint, buffer_footprint, gemm_footprint
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import (
    Buffer,
    Experts,
    LayerEvidence,
    PackedWeight,
    RouterOutput,
    Routing,
)


@dataclass(slots=True)
class MLP:
    """A feed-forward layer, which every rank computes in full."""

    ops: Kernels
    gate_up: PackedWeight
    down: PackedWeight
    # Gives one value for each row, whose sigmoid scales the row's whole output.
    output_gate: PackedWeight | None = None

    def __call__(self, x: Tensor) -> Tensor:
        intermediate = self.ops.gate_up(x, self.gate_up)
        if self.output_gate:
            intermediate = self.ops.sigmoid_gate(intermediate, self.ops.linear(x, self.output_gate))
        return self.ops.linear(intermediate, self.down)

    def footprint(self) -> Footprint:
        intermediate = buffer_footprint("gate_up", self.gate_up.out_features, self.ops.dtype)
        return intermediate + gemm_footprint(self.output_gate) + gemm_footprint(self.down)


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
        self.ops.call(converted.copy_, rows)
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
    routed: Tensor | None = None  # If set, it gets the expert ids of all groups' rows.

    def __call__(self, x: Tensor, metadata: AttentionMetadata, residual: Tensor) -> Tensor:
        """Return the output for `x`, which is the norm of `residual`."""
        ops, positions = self.ops, metadata.positions
        logits = ops.linear(x, self.router)
        router = RouterOutput(logits, *ops.route(logits, metadata, self.routing))
        inputs = self.latent.encode(x) if self.latent else x
        rows = self.dispatcher.dispatch(RoutedRows(inputs, router.ids, router.weights, positions))
        if self.routed is not None:
            ops.call(self.routed[: len(rows.expert_ids)].copy_, rows.expert_ids)
        partial_sums = ops.experts(rows.hidden, rows.expert_ids, rows.routing_weights, self.experts)
        total = self._combine(partial_sums, rows.positions, positions)
        if self.group_evidence:
            # The sum makes the ranks equal again, so what went into it has to be hashed.
            ops.evidence.fingerprint(self.group_evidence, positions, residual, inputs, router)
        if self.evidence and self.evidence is not self.group_evidence:
            self._fingerprint_dispatched(self.evidence, rows)
        if self.latent:
            total = self.latent.decode(total)
        if self.shared:
            ops.call(total.add_, self.shared(x))
        return total

    def _fingerprint_dispatched(self, evidence: LayerEvidence, rows: RoutedRows) -> None:
        """Hash all that came from the groups. Positions stand in for the residual and logits."""
        words = rows.positions.view(torch.float32)[:, None]
        routed = RouterOutput(words, rows.expert_ids, rows.routing_weights)
        self.ops.evidence.fingerprint(evidence, rows.positions, words, rows.hidden, routed)

    def _combine(self, partial_sums: Tensor, positions: Tensor, own_positions: Tensor) -> Tensor:
        """Sum over the ranks, with checksums of what this rank sends and what it receives."""
        checksum, world_size = self.ops.evidence.checksum, self.dispatcher.group.world_size
        if not (self.evidence and self.group_evidence) or world_size == 1:
            return self.dispatcher.combine(partial_sums)
        checksum(self.evidence, positions, partial_sums, MAX_CHECKED_SUM / world_size, sent=True)
        total = self.dispatcher.combine(partial_sums)
        checksum(self.group_evidence, own_positions, total, MAX_CHECKED_SUM, sent=False)
        return total

    def start_checks(self, evidence: LayerEvidence, group_evidence: LayerEvidence) -> None:
        """Leave evidence from now on, and run each of this rank's experts to record its answers."""
        ops, shard, top_k = self.ops, self.experts.shard, self.routing.top_k
        wrong = evidence.wrong_experts[shard.start : shard.stop]
        gate_up = with_known_answers(self.experts.gate_up, ops.dtype, wrong)
        down = with_known_answers(self.experts.down, ops.dtype, wrong)
        self.experts = replace(self.experts, gate_up=gate_up, down=down)
        self.evidence, self.group_evidence = evidence, group_evidence
        x = torch.zeros(1, self.experts.hidden_size, dtype=ops.dtype, device=ops.device)
        routing_weights = torch.zeros(1, top_k, device=ops.device)
        for first in shard[::top_k]:  # Ids past the shard's end are skipped.
            ids = torch.arange(first, first + top_k, dtype=torch.int32, device=ops.device)
            ops.experts(x, ids[None], routing_weights, self.experts)

    def footprint(self) -> Footprint:
        top_k = self.routing.top_k
        own = Footprint(top_k=top_k, expert_intermediate_size=self.experts.intermediate_size)
        own += gemm_footprint(self.router)
        own += buffer_footprint("route", top_k, torch.int32)
        own += buffer_footprint("route", top_k, torch.float32)
        hidden_size = self.experts.hidden_size
        sums = frozenset({Buffer("experts", hidden_size, torch.float64)})
        shapes = AllGatherDispatcher.buffers(hidden_size, top_k, self.ops.dtype)
        own += Footprint(buffers=sums, dispatch_buffers=sums | {Buffer(*each) for each in shapes})
        return sum((part.footprint() for part in (self.shared, self.latent) if part), own)
