"""Puts the experts' outputs into the slots of a routed return, and takes them out again."""

import torch
from torch import Tensor

from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.collectives.routed_return import NONE, ReturnRoutes, ReturnShape, route_returns
from lockstep.model.kernels.types import KnownRows, RowCheck


class ReturnPacker:
    """Outputs are rows of int32. Each travels with a hash of itself and of its choice's number.

    A wrong hash raises `alarms`, which has a value for each row of all groups, to `code`.
    """

    def __init__(self, check_rows: RowCheck) -> None:
        self._check_rows = check_rows

    def route(
        self, ids: Tensor, num_placed: int, shape: ReturnShape, groups: AttentionGroups, rank: int
    ) -> ReturnRoutes:
        return route_returns(ids, num_placed, shape, groups, rank)

    def pack(self, outputs: Tensor, routes: ReturnRoutes) -> Tensor:
        """Return the [ranks * slots, words] to send, given an output for each choice."""
        sent = outputs.index_select(0, routes.sent.clamp(min=0))
        hashes = outputs.new_zeros(len(outputs), dtype=torch.int64)
        unused = hashes.new_zeros(1), torch.zeros_like(routes.sent)
        self._check_rows(KnownRows(outputs, hashes), routes.sent, *unused)
        sealed = hashes[routes.sent] + 2 * routes.sent
        _hashes(sent, routes.shape).copy_(sealed.view(-1, routes.shape.slots))
        return sent

    def check_sent(self, sent: Tensor, routes: ReturnRoutes, alarms: Tensor, code: int) -> None:
        sealed, choices = _hashes(sent, routes.shape).flatten(), routes.sent.clamp(min=0)
        self._check(sent, sealed, choices, routes.sent != NONE, routes.top_k, alarms, code)

    def unpack(self, received: Tensor, routes: ReturnRoutes, alarms: Tensor, code: int) -> Tensor:
        """Return the output of each of this group's choices. One without a slot may get any."""
        slots = routes.received.clamp(min=0)
        own, choices = received.index_select(0, slots), _count(slots, routes.first_choice)
        sealed = _hashes(received, routes.shape).flatten()[slots]
        self._check(own, sealed, choices, routes.received != NONE, routes.top_k, alarms, code)
        return own

    def _check(
        self,
        outputs: Tensor,
        sealed: Tensor,
        choices: Tensor,
        is_used: Tensor,
        top_k: int,
        alarms: Tensor,
        code: int,
    ) -> None:
        wrong = alarms.new_zeros(len(alarms))
        known = KnownRows(outputs, (sealed - 2 * choices) | 1)
        self._check_rows(known, _count(choices, 0).where(is_used, NONE), wrong, choices // top_k)
        alarms.clamp_(wrong * code)


def _hashes(slots: Tensor, shape: ReturnShape) -> Tensor:
    """View the hashes behind each rank's outputs, as [ranks, slots]."""
    behind = slots.view(-1, shape.slots, slots.shape[1])[:, shape.capacity :]
    return behind.flatten(1).view(torch.int64)[:, : shape.slots]


def _count(like: Tensor, first: int) -> Tensor:
    return torch.arange(first, first + len(like), dtype=torch.int32, device=like.device)
