"""The trainer's end of the process group over which `LLM.update_weights` sends tensors."""

import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

GROUP_NAME = "lockstep"
LOOPBACK = "127.0.0.1"


class WeightSender:
    """Rank 0 of a Gloo group on loopback. It leaves torch.distributed's own groups alone."""

    def __init__(self, server_ranks: int, timeout: float) -> None:
        """Open the store. The server must then be sent `init_info` while `connect` waits."""
        self._timeout, self._world_size = timedelta(seconds=timeout), server_ranks + 1
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            LOOPBACK,
            port,
            is_master=True,
            timeout=self._timeout,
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
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._devices = self._timeout, [gloo.create_device(hostname=LOOPBACK)]
        store = dist.PrefixStore(f"{GROUP_NAME}/{GROUP_NAME}//cpu/", self._store)
        self._backend = gloo(store, 0, self._world_size, options)

    def send(self, tensors: dict[str, torch.Tensor]) -> None:
        for tensor in tensors.values():
            data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
            self._backend.broadcast(data, 0).wait(self._timeout)


def update_info(tensors: dict[str, torch.Tensor]) -> dict[str, object]:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or hasattr(tensor, "full_tensor"):
            raise TypeError(f"{name} must be a whole tensor, not a {type(tensor).__name__}.")
    return {
        "names": list(tensors),
        "dtype_names": [str(tensor.dtype) for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }
