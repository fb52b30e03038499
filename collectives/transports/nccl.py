"""The transport for tensors on GPUs."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from lockstep.collectives.order import Tag
from lockstep.collectives.transports.base import TensorTransport

WATCHDOG_GRACE_SECONDS = 10.0
TRIAL_VALUES = 1 << 20  # For each rank.
# Torch 2.13 gave these new names, and warns at the old ones.
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def describe_error(error: Exception) -> str:
    """Return one of torch's errors on one line. It gives NCCL's own cause only on its fourth."""
    return " ".join(str(error).partition("\nException raised from")[0].split())


class Nccl(TensorTransport):
    """Enqueues on the current CUDA stream. The step's digest checks the order, not tags."""

    name = "nccl"

    def __init__(
        self, device: torch.device, timeout: float, on_loopback: bool, tp_size: int
    ) -> None:
        """Form the communicators and use them, so that they have their connections and buffers.

        No two collectives run at once, and all ranks have one order, so they cannot deadlock.
        """
        # With registered buffers, a graph of both tiny and large collectives can hang on RDMA.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        if on_loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        self._defers = False
        self._deferred: dist.Work | None = None
        self._world_size, rank = dist.get_world_size(), dist.get_rank()
        new_group = partial(
            dist.new_group, backend="nccl", timeout=timedelta(seconds=timeout), device_id=device
        )
        self._group = self._tp_group = new_group()
        if 1 < tp_size < self._world_size:
            firsts = range(0, self._world_size, tp_size)
            replicas = [new_group(ranks=list(range(first, first + tp_size))) for first in firsts]
            self._tp_group = replicas[rank // tp_size]
        for size in (1, TRIAL_VALUES):  # NCCL connects anew for each algorithm, which sizes choose.
            sums = torch.zeros(self._world_size, size, dtype=torch.float64, device=device)
            own = sums[rank]
            dist.all_reduce(sums, group=self._group)
            _all_gather_single(sums.view(-1), own, group=self._group)
            _reduce_scatter_single(own, sums.view(-1), group=self._group)
            dist.all_to_all_single(torch.empty_like(sums), sums, group=self._group)
            if self._tp_group is not self._group:
                _all_gather_single(
                    sums[:tp_size].view(-1), sums[rank % tp_size], group=self._tp_group
                )

    def set_timeout(self, seconds: float) -> None:
        """Let torch's watchdog fire last, since it ends the process without telling clients."""
        for group in (self._group, self._tp_group):
            group.set_timeout(timedelta(seconds=seconds + WATCHDOG_GRACE_SECONDS))

    def defer_next(self) -> None:
        self._defers = True

    def wait(self) -> None:
        if self._deferred:
            self._deferred.wait()  # It is the stream that waits, and not the host.
        self._defers, self._deferred = False, None

    def _enqueue(self, collective: Callable[..., Any], *arguments: object, group: object) -> None:
        """A deferred collective goes to a stream of torch's own, also within a graph."""
        defers = self._defers
        self.wait()
        self._deferred = collective(*arguments, group=group, async_op=defers)

    def all_reduce(self, tag: Tag, tensor: torch.Tensor) -> None:
        self._enqueue(dist.all_reduce, tensor, group=self._group)

    def all_gather(self, tag: Tag, tensor: torch.Tensor) -> torch.Tensor:
        stacked = tensor.new_empty(self._world_size, *tensor.shape)
        self._enqueue(_all_gather_single, stacked, tensor, group=self._group)
        return stacked

    def all_to_all(
        self, tag: Tag, rows: torch.Tensor, counts: list[int], rank: int
    ) -> torch.Tensor:
        received = rows.new_empty(len(counts), counts[rank], rows.shape[1])
        sizes = [counts[rank]] * len(counts), counts
        self._enqueue(
            dist.all_to_all_single, received.flatten(0, 1), rows, *sizes, group=self._group
        )
        return received

    # NCCL works in place when a rank's part lies where it belongs in the whole.
    def all_gather_in_place(self, tag: Tag, stacked: torch.Tensor, rank: int, among: range) -> None:
        group = self._group if len(among) == self._world_size else self._tp_group
        own = stacked[rank - among.start]
        self._enqueue(_all_gather_single, stacked.view(-1), own.view(-1), group=group)

    def reduce_scatter(self, tag: Tag, tensor: torch.Tensor, own: torch.Tensor) -> None:
        if own.numel() * self._world_size == tensor.numel():
            self._enqueue(_reduce_scatter_single, own.view(-1), tensor.view(-1), group=self._group)
        else:  # Several ranks want each part.
            self.all_reduce(tag, tensor)
