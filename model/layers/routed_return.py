"""Brings each expert's output to its row's attention group, and adds the outputs up there.

The bits are those of the all-reduce, since both add the same rounded outputs on the grid. An output
that finds no slot makes its row NaN, so that the cross-check stops it like any other.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.collectives.group import Group
from lockstep.collectives.order import Kind
from lockstep.collectives.routed_return import NONE, ReturnRoutes, ReturnShape, route_returns
from lockstep.model.evidence.fields import LayerField, RowField, alarm_code
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import Experts, KnownRows, LayerEvidence, RouterOutput


class InFlight(NamedTuple):
    shape: ReturnShape
    routes: ReturnRoutes
    sent: Tensor  # These two are [ranks * slots, words].
    received: Tensor


@dataclass(frozen=True, slots=True)
class RoutedReturn:
    """Each output travels with its hash, which its sender checks as well as its receivers."""

    ops: Kernels
    group: Group
    layer: int
    evidence: LayerEvidence  # For the rows of all groups.

    def send(self, outputs: Tensor, ids: Tensor, experts: Experts) -> InFlight:
        """Begin the all-to-all. `outputs` and `ids` are for the rows of all groups."""
        group, groups = self.group, self.group.attention_groups
        words = outputs.view(ids.numel(), -1).view(torch.int32)
        sizes = ids.shape[1], experts.num_placed, group.world_size, words[0].nbytes
        shape = ReturnShape.of(len(ids) // groups.num_groups, *sizes)
        routes = route_returns(ids, experts.num_placed, shape, groups, group.rank)
        sent = words.index_select(0, routes.sent.clamp(min=0))
        _hashes(sent, shape).copy_(self._seal(words, routes.sent).view(-1, shape.slots))
        received = group.all_to_all(sent, [shape.slots] * group.world_size, Kind.COMBINE)
        return InFlight(shape, routes, sent, received.flatten(0, 1))

    def add_up(self, in_flight: InFlight, router: RouterOutput, experts: Experts) -> Tensor:
        """Return the sums of this rank's group's rows, whose routing that is."""
        ops, (shape, routes, sent, received), top_k = self.ops, in_flight, router.ids.shape[1]
        sealed, choices = _hashes(sent, shape).flatten(), routes.sent.clamp(min=0)
        self._check(sent, sealed, choices, routes.sent != NONE, top_k, LayerField.SENT)

        slots = routes.received.clamp(min=0)
        own = received.index_select(0, slots)
        weights = router.weights.masked_fill(routes.overflowed.view_as(router.ids), torch.nan)
        total = ops.weigh_outputs(own.view(ops.dtype), router.ids, weights, experts)
        choices = _count(slots, self.group.own_group * len(slots))
        sealed = _hashes(received, shape).flatten()[slots]
        self._check(own, sealed, choices, routes.received != NONE, top_k, LayerField.ROUTING)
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
