"""A loaded model, as the step sees it. It is the same for every family."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata, Batch
from lockstep.model.drafters.base import Drafter, ForwardOutput
from lockstep.model.evidence.fields import LayerField
from lockstep.model.evidence.stored import StoredChecks
from lockstep.model.evidence.tables import Evidence
from lockstep.model.footprint import Footprint
from lockstep.model.halves import half_of, halves_of, rejoin, take_turns
from lockstep.model.layers.base import Mixer, Pools
from lockstep.model.layers.embedding import Embedding, LMHead
from lockstep.model.layers.moe import MoE
from lockstep.model.layers.stack import Layer, Stack


@dataclass
class Decoder:
    """This rank's part of a model, with its caches and its drafter."""

    embedding: Embedding
    stack: Stack
    lm_head: LMHead
    drafter: Drafter | None = None
    expert_load: Tensor = field(init=False)  # [MoE layers, experts]: the rows routed so far.
    evidence: Evidence = field(init=False)  # Of the last forward pass, for the rows of all groups.
    # For the rows of this rank's attention group. With one group it is `evidence`.
    group_evidence: Evidence = field(init=False)
    check_stored: StoredChecks = field(init=False)
    # [layers, rows of all groups, top_k]: the last forward pass's indexes into each placement.
    routed: Tensor | None = field(init=False, default=None)

    def __call__(self, metadata: AttentionMetadata, in_halves: bool = False) -> ForwardOutput:
        """Run the forward pass, up to but not including the LM head.

        Its buffers stay guarded until `BufferGuards.end`.
        """
        num_rows, num_groups = len(metadata.tokens), self.lm_head.group.attention_groups.num_groups
        self.evidence.clear(num_groups * num_rows)
        if num_groups > 1:
            self.group_evidence.clear(num_rows)
        residual = self.embedding(metadata.tokens)
        self.stack.ops.guards.begin(residual)
        aux_layers = self.drafter.aux_layers if self.drafter else ()
        aux = dict.fromkeys(aux_layers, residual)  # The stack replaces these values.
        hidden = (self._in_halves if in_halves else self.stack)(residual, metadata, aux)
        self.check_stored(metadata)
        final = self.group_evidence.by_layer[-1]
        self.stack.ops.evidence.fingerprint(final, metadata.positions, residual, hidden)
        return ForwardOutput(residual, hidden, [aux[layer] for layer in aux_layers])

    def _in_halves(
        self, residual: Tensor, metadata: AttentionMetadata, aux: dict[int, Tensor]
    ) -> Tensor:
        """Run the stack on two halves of the rows. The back end must not reuse its buffers."""
        num_rows, num_groups = len(residual), self.lm_head.group.attention_groups.num_groups
        halves, guards = halves_of(num_rows), self.stack.ops.guards
        states, alarms = [dict(aux) for _ in halves], [guards.alarm] * len(halves)

        def before_turn(half: int) -> None:
            alarms[1 - half], guards.alarm = guards.alarm, alarms[half]
            self.evidence.begin_at(num_groups * halves[half].start)
            self.group_evidence.begin_at(halves[half].start)

        works = [
            self.stack.turns(residual[rows], half_of(metadata, rows), own)
            for rows, own in zip(halves, states, strict=True)
        ]
        hidden = torch.cat(take_turns(works, before_turn))
        before_turn(0)
        aux |= {layer: torch.cat([own[layer] for own in states]) for layer in aux}
        rejoin(self.evidence.rows, num_groups, num_rows)
        if self.routed is not None:
            rejoin(self.routed.transpose(0, 1), num_groups, num_rows)
        return hidden

    @property
    def layers(self) -> list[Layer]:
        """The model's layers, followed by the drafter's."""
        return self.stack.layers + (self.drafter.layers if self.drafter else [])

    @property
    def mixers(self) -> list[Mixer]:
        return [layer.mixer for layer in self.layers if layer.mixer]

    @property
    def moes(self) -> list[MoE]:
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, MoE)]

    @property
    def is_sparse(self) -> bool:
        """Whether it routes. In a dense model every row goes to all the slices of each MLP."""
        return any(moe.routing.top_k < moe.router.out_features for moe in self.moes)

    def rows_by_rank(self, load: list[list[int]]) -> list[int]:
        """Add up the rows that each rank's experts took, from `load` by layer and expert."""
        by_layer = [
            moe.dispatcher.rows_by_rank(rows) for moe, rows in zip(self.moes, load, strict=True)
        ]
        return [sum(layers) for layers in zip(*by_layer, strict=True)]

    def footprint(self) -> Footprint:
        return self.stack.footprint() + (self.drafter.footprint() if self.drafter else Footprint())

    def allocate(self, pools: Pools) -> None:
        """Allocate every layer's caches and state, and the counters of expert load."""
        for mixer in self.mixers:
            mixer.allocate(pools)
        experts = max((moe.router.out_features for moe in self.moes), default=0)
        self.expert_load = torch.zeros(len(self.moes), experts, device=self.stack.ops.device).long()
        for moe, load in zip(self.moes, self.expert_load, strict=True):
            moe.routing = replace(moe.routing, expert_load=load)

    def keep_routing(self, max_rows: int, top_k: int) -> None:
        """Allocate `routed`, for that many rows of all attention groups."""
        layers, device = self.stack.layers, self.stack.ops.device
        self.routed = torch.zeros(len(layers), max_rows, top_k, dtype=torch.int32, device=device)
        for layer, routed in zip(layers, self.routed, strict=True):
            if isinstance(layer.mlp, MoE):
                layer.mlp.routed = routed

    def start_checks(self, max_rows: int) -> None:
        """Allocate the evidence, and give all that the model stores its known answers.

        `max_rows` is for each attention group. A drafter's own layers are not checked. Their faults
        can cost drafts, but never a token.
        """
        layers, ops, groups = self.stack.layers, self.stack.ops, self.lm_head.group.attention_groups
        placed = max((len(moe.dispatcher.placement) for moe in self.moes), default=0)
        self.evidence = Evidence(ops.device, groups.num_groups * max_rows, len(layers), placed)
        self.group_evidence = self.evidence
        if groups.num_groups > 1:
            self.group_evidence = Evidence(ops.device, max_rows, len(layers), placed)
        for index, layer in enumerate(layers):
            layer.alarm = self.group_evidence.alarm(index, LayerField.RESIDUAL)
            if layer.mixer:
                layer.mixer.start_checks(self.group_evidence.alarm(index, LayerField.WRONG_MIXER))
            if isinstance(layer.mlp, MoE):
                layer.mlp.start_checks(index, self.evidence, self.group_evidence)
        self.check_stored = StoredChecks(self.stack, self.embedding.table, self.group_evidence)
        self.lm_head.start_checks(self.evidence.layers[-1, LayerField.WRONG_ANSWER, None])

    def commit(self, batch: Batch, accepted: Tensor) -> None:
        """Take the rejected drafts out of recurrent state, without reading `accepted` on the host.

        In replay mode, the forward pass left each slot's state as it was before the drafts, and
        the accepted drafts are now run again. In snapshot mode, it left the state as it was after
        all drafts, and a rejection restores the snapshot from before the rejected draft.
        """
        if (rollback := batch.rollback) is None:
            return
        if batch.metadata.replay_rows is not None:
            rollback = replace(rollback, num_writes=accepted)
        else:
            rejected = (accepted < batch.num_drafts).int()
            snapshots = rollback.initial_states + accepted
            rollback = replace(rollback, initial_states=snapshots, num_writes=rejected)
        for mixer in self.mixers:
            mixer.commit(rollback)

    def corrupt(self, block: int, state: int) -> None:
        """For a drill, corrupt that recurrent state, or that KV block if the model has no state."""
        recurrent = [mixer for mixer in self.mixers if mixer.footprint().recurrent_layers]
        for mixer in recurrent or self.mixers:
            for tensor in mixer.stored(block, state):
                tensor.neg_()
