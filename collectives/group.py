"""The one door to the other ranks. It tags and records every collective that goes through it."""

import hashlib
import itertools
import math
from array import array
from collections.abc import Callable

import torch

from collectives.order import CollectiveError, Kind, Phase, Tag
from collectives.transports.base import HostTransport, TensorTransport


class Group:
    """Messages go over `host`, tensors over `tensors`. One rank alone has neither."""

    def __init__(
        self, rank: int = 0, world_size: int = 1, host: HostTransport | None = None
    ) -> None:
        self.rank = rank
        self.world_size = world_size
        self.host = host
        self.tensors: TensorTransport | None = host
        self.trace: list[Tag] = []  # The current step's collectives.
        self.on_collective: Callable[[Tag], None] = lambda tag: None
        self._timeout = math.inf
        self._step = 0
        self._phase = Phase.START

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        for transport in (self.host, self.tensors):
            if transport:
                transport.set_timeout(seconds)

    def check_timeout(self, waited: float) -> None:
        """Raise if a device that has been busy for `waited` seconds should be given up on."""
        if gone := self.host.exited_ranks() if self.host else []:
            raise CollectiveError(f"rank {gone[0]} exited during step {self._step}")
        if waited > self._timeout:
            raise CollectiveError(
                f"the device did not finish step {self._step} within {self._timeout:g} s"
            )

    def begin(self, step: int) -> None:
        self._step = step
        self._phase = Phase.ANNOUNCE
        self.trace = []

    def enter(self, phase: Phase) -> None:
        self._phase = phase

    def digest(self) -> bytes:
        """Equal on all ranks that have run the same collectives in this step."""
        fields = array("q", itertools.chain.from_iterable(self.trace))
        return hashlib.blake2b(fields, digest_size=8).digest()

    def broadcast(self, message: bytes) -> bytes:
        """Rank 0's message. The other ranks pass an empty one."""
        tag = self.record(Kind.BROADCAST, 0)
        return self.host.all_gather_bytes(tag, message)[0] if self.host else message

    def all_gather_bytes(self, message: bytes) -> list[bytes]:
        tag = self.record(Kind.EXCHANGE, 0)
        return self.host.all_gather_bytes(tag, message) if self.host else [message]

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        tag = self.record(Kind.SUM, tensor.nbytes)
        if self.tensors:
            self.tensors.all_reduce(tag, tensor)
        return tensor

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        tag = self.record(Kind.GATHER, tensor.nbytes)
        return self.tensors.all_gather(tag, tensor) if self.tensors else tensor[None]

    def record(self, kind: int, size: int) -> Tag:
        tag = Tag(self._step, self._phase, kind, size)
        self.trace.append(tag)
        self.on_collective(tag)
        return tag
