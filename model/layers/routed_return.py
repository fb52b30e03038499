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
from lockstep.collectives.routed_return import ReturnRoutes, ReturnShape
from lockstep.model.evidence.fields import LayerField, RowField, alarm_code
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import Experts, LayerEvidence, RouterOutput


class InFlight(NamedTuple):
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
        group, groups, packer = self.group, self.group.attention_groups, self.ops.return_packer()
        words = outputs.view(ids.numel(), -1).view(torch.int32)
        sizes = ids.shape[1], experts.num_placed, group.world_size, words[0].nbytes
        shape = ReturnShape.of(len(ids) // groups.num_groups, *sizes)
        routes = packer.route(ids, experts.num_placed, shape, groups, group.rank)
        sent = packer.pack(words, routes)
        received = group.all_to_all(sent, [shape.slots] * group.world_size, Kind.COMBINE)
        return InFlight(routes, sent, received.flatten(0, 1))

    def add_up(self, in_flight: InFlight, router: RouterOutput, experts: Experts) -> Tensor:
        """Return the sums of this rank's group's rows, whose routing that is."""
        ops, packer, (routes, sent, received) = self.ops, self.ops.return_packer(), in_flight
        alarms = self.evidence.rows[:, RowField.ALARM]
        packer.check_sent(sent, routes, alarms, alarm_code(self.layer, LayerField.SENT))
        own = packer.unpack(received, routes, alarms, alarm_code(self.layer, LayerField.ROUTING))
        weights = router.weights.masked_fill(routes.overflowed.view_as(router.ids), torch.nan)
        return ops.weigh_outputs(own.view(ops.dtype), router.ids, weights, experts)
