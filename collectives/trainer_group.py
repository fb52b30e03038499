"""A process group of a trainer and a server's ranks, in which rank 0 broadcasts weights.

It is made without torch.distributed's global state, which both sides use for groups of their own.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lockstep.collectives.routes import address_towards

GRACE_SECONDS = 1  # In which torch's own error, which says more, can come first.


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

        def join() -> Any:
            connection = dist.TCPStore(*address, world_size, timeout=limit)
            keys = dist.PrefixStore(f"{prefix}/{device.type}/", connection)
            options: Any
            if device.type == "cuda":
                options = dist.ProcessGroupNCCL.Options()
                options._timeout = limit
                return dist.ProcessGroupNCCL(keys, rank, world_size, options)
            gloo: Any = dist.ProcessGroupGloo
            options = gloo._Options()
            options._timeout = limit
            options._devices = [gloo.create_device(hostname=address_towards(address[0]))]
            return gloo(keys, rank, world_size, options)

        self._backend = self._within_timeout(join)

    def broadcast(self, tensor: torch.Tensor) -> None:
        self._within_timeout(lambda: self._backend.broadcast(tensor, 0).wait(self._timeout))

    def _within_timeout(self, action: Callable[[], Any]) -> Any:
        """torch's own timeouts do not cover a peer that accepts a connection and never answers.

        So the action runs in a thread, which is left behind if it takes too long.
        """
        result = Future[Any]()

        def run() -> None:
            try:
                with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                    result.set_result(action())
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        if not wait([result], self._timeout.total_seconds() + GRACE_SECONDS).done:
            raise TimeoutError("the other side does not answer")
        return result.result()
