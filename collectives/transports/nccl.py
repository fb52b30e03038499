"""The transport for tensors on GPUs."""

from datetime import timedelta

import torch
import torch.distributed as dist

from collectives.order import Tag
from collectives.transports.base import TensorTransport

WATCHDOG_GRACE = 10.0
# Torch 2.13 gave this a new name, and warns at the old one.
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Nccl(TensorTransport):
    """Enqueues on the current CUDA stream. It carries no tag; the step's digest covers it."""

    name = "nccl"

    def __init__(self, device: torch.device, timeout: float) -> None:
        self._world = dist.get_world_size()
        # With a device, the communicator is formed now, and so fails now if it is going to.
        self._group = dist.new_group(
            backend="nccl", timeout=timedelta(seconds=timeout), device_id=device
        )

    def set_timeout(self, seconds: float) -> None:
        """Torch's watchdog ends the process without a word to clients, so it gets the last turn."""
        self._group.set_timeout(timedelta(seconds=seconds + WATCHDOG_GRACE))

    def all_reduce(self, tag: Tag, tensor: torch.Tensor) -> None:
        dist.all_reduce(tensor, group=self._group)

    def all_gather(self, tag: Tag, tensor: torch.Tensor) -> torch.Tensor:
        stacked = tensor.new_empty(self._world, *tensor.shape)
        _all_gather_single(stacked, tensor, group=self._group)
        return stacked
