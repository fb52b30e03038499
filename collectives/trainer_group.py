"""A process group of a trainer and a server's ranks, in which rank 0 broadcasts weights.

It is made without torch.distributed's global state, which both sides use for groups of their own.
"""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lockstep.collectives.routes import address_towards


class TrainerGroup:
    def __init__(
        self,
        address: tuple[str, int],
        rank: int,
        world_size: int,
        device: torch.device,
        timeout: float,
        name: str | None = None,
    ) -> None:
        """Join over NCCL on a GPU, and over Gloo on a CPU. Rank 0's store is at `address`.

        The store's keys are those of the trainer's default group or, with a `name`, of the group
        that trainers make for SGLang.
        """
        self.device = device
        self._timeout = limit = timedelta(seconds=timeout)
        prefix = f"{name}/{name}/" if name else "default_pg/0/"
        connection = dist.TCPStore(*address, world_size, timeout=limit)
        store = dist.PrefixStore(f"{prefix}/{device.type}/", connection)
        options: Any
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = limit
            self._backend: Any = dist.ProcessGroupNCCL(store, rank, world_size, options)
        else:
            gloo: Any = dist.ProcessGroupGloo
            options = gloo._Options()
            options._timeout = limit
            options._devices = [gloo.create_device(hostname=address_towards(address[0]))]
            self._backend = gloo(store, rank, world_size, options)

    def broadcast(self, tensor: torch.Tensor) -> None:
        self._backend.broadcast(tensor, 0).wait(self._timeout)
