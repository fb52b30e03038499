"""Brings each expert's output to its row's attention group, and adds the outputs up there.

The bits are those of the all-reduce, since both add the same rounded outputs on the grid. An output
that finds no slot makes its row NaN, so that the cross-check stops it like any other.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.collectives.group import Group
from lockstep.collectives.order import Kind
from lockstep.collectives.routed_return import NONE, ReturnShape, route_returns
from lockstep.model.evidence.fields import LayerField, RowField, alarm_code
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import Experts, KnownRows, LayerEvidence


@dataclass(frozen=True, slots=True)
class RoutedReturn:
    """Each output travels with its hash, which its sender checks as well as its receivers."""

    ops: Kernels
    group: Group
    layer: int
    evidence: LayerEvidence  # For the rows of all groups.

    def __call__(self, outputs: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        """Return the sums of this rank's group's rows. The arguments are for all groups' rows."""
        ops, group, top_k = self.ops, self.group, ids.shape[1]
        own_ids, own_weights = group.own_rows(ids), group.own_rows(weights)
        words = outputs.view(ids.numel(), -1).view(torch.int32)
        sizes = top_k, experts.num_placed, group.world_size, words[0].nbytes
        shape = ReturnShape.of(len(own_ids), *sizes)
        routes = route_returns(ids, experts.num_placed, shape, group.attention_groups, group.rank)

        choices = routes.sent.clamp(min=0)
        sent = words.index_select(0, choices)
        _hashes(sent, shape).copy_(self._seal(words, routes.sent).view(-1, shape.slots))
        received = group.all_to_all(sent, [shape.slots] * group.world_size, Kind.COMBINE)
        sealed = _hashes(sent, shape).flatten()
        self._check(sent, sealed, choices, routes.sent != NONE, top_k, LayerField.SENT)

        slots, received = routes.received.clamp(min=0), received.flatten(0, 1)
        own = received.index_select(0, slots)
        own_weights = own_weights.masked_fill(routes.overflowed.view_as(own_ids), torch.nan)
        total = ops.weigh_outputs(own.view(outputs.dtype), own_ids, own_weights, experts)
        choices = _count(slots, group.own_group * len(slots))
        sealed = _hashes(received, shape).flatten()[slots]
        self._check(own, sealed, choices, routes.received != NONE, top_k, LayerField.RECEIVED)
        return total

    def _seal(self, words: Tensor, choices: Tensor) -> Tensor:
        """Hash those choices' outputs. The choice counts too, so one cannot pass for another."""
        hashes = words.new_zeros(len(words), dtype=torch.int64)
        unused = hashes.new_zeros(1), torch.zeros_like(choices)
        self.ops.evidence.check_rows(KnownRows(words, hashes), choices, *unused)
        return hashes[choices] + 2 * choices

    def _check(
        self,
        words: Tensor,
        sealed: Tensor,
        choices: Tensor,
        is_used: Tensor,
        top_k: int,
        part: LayerField,
    ) -> None:
        """Raise the alarm for each row with a choice whose `words` are not what was `sealed`."""
        alarms = self.evidence.rows[:, RowField.ALARM]
        wrong = alarms.new_zeros(len(alarms))
        known = KnownRows(words, (sealed - 2 * choices) | 1)
        indexes = _count(choices, 0).where(is_used, NONE)
        self.ops.evidence.check_rows(known, indexes, wrong, choices // top_k)
        alarms.clamp_(wrong * alarm_code(self.layer, part))


def _hashes(slots: Tensor, shape: ReturnShape) -> Tensor:
    """View the hashes behind each rank's outputs, as [ranks, slots]."""
    behind = slots.view(-1, shape.slots, slots.shape[1])[:, shape.capacity :]
    return behind.flatten(1).view(torch.int64)[:, : shape.slots]


def _count(like: Tensor, first: int) -> Tensor:
    return torch.arange(first, first + len(like), dtype=torch.int32, device=like.device)
