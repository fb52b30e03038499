"""Launches the Triton kernels of a routed return."""

import torch
from torch import Tensor

from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.collectives.routed_return import ReturnRoutes, ReturnShape
from lockstep.model.kernels.gpu.launcher import Launcher
from lockstep.model.kernels.gpu.triton import returns as kernels
from lockstep.model.kernels.returns import ReturnPacker


class TritonReturnPacker(ReturnPacker):
    """Takes one launch for each operation, where torch takes about twenty."""

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def route(
        self, ids: Tensor, num_placed: int, shape: ReturnShape, groups: AttentionGroups, rank: int
    ) -> ReturnRoutes:
        world_size, count = groups.num_groups * groups.size, ids.numel() // groups.num_groups
        sent, received = ids.new_empty(world_size * shape.slots), ids.new_empty(count)
        tensors = sent, received, ids.new_empty(count, dtype=torch.bool)
        sizes = count, num_placed, shape.capacity, shape.slots, groups.size, rank
        self._launch(kernels.route_returns, (world_size, 2), *tensors, ids, *sizes)
        return ReturnRoutes(shape, ids.shape[1], groups.group_of(rank) * count, *tensors)

    def pack(self, outputs: Tensor, routes: ReturnRoutes) -> Tensor:
        sent = outputs.new_empty(len(routes.sent), outputs.shape[1])
        sizes = routes.shape.capacity, routes.shape.slots, outputs.shape[1]
        tensors = sent, sent.view(torch.int64), outputs, routes.sent
        self._launch(kernels.pack_returns, (len(sent),), *tensors, *sizes)
        return sent

    def check_sent(self, sent: Tensor, routes: ReturnRoutes, alarms: Tensor, code: int) -> None:
        self._check_slots(None, sent, routes, alarms, code)

    def unpack(self, received: Tensor, routes: ReturnRoutes, alarms: Tensor, code: int) -> Tensor:
        own = received.new_empty(len(routes.received), received.shape[1])
        self._check_slots(own, received, routes, alarms, code)
        return own

    def _check_slots(
        self, out: Tensor | None, slots: Tensor, routes: ReturnRoutes, alarms: Tensor, code: int
    ) -> None:
        listed = routes.sent if out is None else routes.received
        self._launch(
            kernels.check_returns,
            (len(listed),),
            alarms[:, None],
            out,
            slots,
            slots.view(torch.int64),
            listed,
            int(code),
            routes.first_choice,
            routes.shape.capacity,
            routes.shape.slots,
            alarms.stride(0),
            routes.top_k,
            slots.shape[1],
        )
