"""The trainer's end of the process group over which `LLM.update_weights` sends tensors."""

import socket
from collections.abc import Iterable
from datetime import timedelta

import torch
import torch.distributed as dist

from lockstep.collectives.trainer_group import TrainerGroup

GROUP_NAME = "lockstep"
LOOPBACK = "127.0.0.1"


class WeightSender:
    """Rank 0 of a Gloo group on loopback. It leaves torch.distributed's own groups alone."""

    def __init__(self, server_ranks: int, timeout: float) -> None:
        """Open the store. The server must then be sent `init_info` while `connect` waits."""
        self._timeout, self._world_size = timeout, server_ranks + 1
        listener = socket.create_server((LOOPBACK, 0))
        self._port = port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            LOOPBACK,
            port,
            is_master=True,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self.init_info = {
            "master_address": LOOPBACK,
            "master_port": port,
            "world_size": self._world_size,
            "group_name": GROUP_NAME,
            "backend": "gloo",
        }

    def connect(self) -> None:
        place = (LOOPBACK, self._port), 0, self._world_size, torch.device("cpu")
        self._group = TrainerGroup(*place, self._timeout, GROUP_NAME, self._store)

    def send(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            self._group.broadcast(tensor.cpu().contiguous().view(-1).view(torch.uint8))
