"""The process group. Every collective goes through it, and it tags and records each one."""

import hashlib
import itertools
import math
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.collectives.messages import seal, unseal
from lockstep.collectives.order import CollectiveError, Kind, Phase, Tag
from lockstep.collectives.transports.base import HostTransport, TensorTransport


class Group:
    """Byte messages go over the `host` transport, and tensors over `tensors`.

    A group of one rank has neither, but still records its collectives.
    """

    def __init__(
        self,
        rank: int = 0,
        world_size: int = 1,
        host: HostTransport | None = None,
        on_collective: Callable[[Tag], None] = lambda tag: None,
    ) -> None:
        self.rank = rank
        self.world_size = world_size
        self.attention_groups = AttentionGroups(1, world_size)
        self.host = host
        self.tensors: TensorTransport | None = host
        self.trace: list[Tag] = []  # The current step's collectives.
        self._on_collective = on_collective
        self._timeout = math.inf
        self._step = 0
        self._phase = Phase.START

    def divide(self, num_groups: int, min_replicas: int = 1) -> None:
        """Divide the ranks into attention groups. Do it before a model is built."""
        self.attention_groups = AttentionGroups.of(self.world_size, num_groups, min_replicas)

    @property
    def tp_rank(self) -> int:
        """This rank's place among those that share its replica."""
        return self.rank % self.attention_groups.tp_size

    @property
    def own_group(self) -> int:
        return self.attention_groups.group_of(self.rank)

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        for transport in (self.host, self.tensors):
            if transport:
                transport.set_timeout(seconds)

    @property
    def sent_words(self) -> int | None:
        """See `TensorTransport.sent_words`."""
        return self.tensors.sent_words if self.tensors else None

    def check_timeout(self, waited: float) -> None:
        """Raise if a rank has exited, or the device has been busy for longer than the timeout."""
        if exited := self.host.exited_ranks() if self.host else []:
            raise CollectiveError(f"rank {exited[0]} exited during step {self._step}")
        if waited > self._timeout:
            raise CollectiveError(
                f"the device did not finish step {self._step} within {self._timeout:g} s"
            )

    def begin(self, step: int, trace: list[Tag] | None = None) -> None:
        """Start a step, or with its `trace` so far, come back to one."""
        self._step = step
        self._phase = Phase.ANNOUNCE
        self.trace = [] if trace is None else trace

    def enter(self, phase: Phase) -> None:
        self._phase = phase

    def digest(self) -> bytes:
        """Return a hash of the step's collectives so far, for the ranks to compare."""
        fields = array("q", itertools.chain.from_iterable(self.trace))
        return hashlib.blake2b(fields, digest_size=8).digest()

    @contextmanager
    def overlapped(self, is_wanted: bool = True) -> Iterator[None]:
        """Let the block's first collective run beside the rest of it, which may not touch its data.

        Any other collective waits for that one, so their order stays as it is written. The block
        may give way to another such block, whose collective then goes on past this one's end.
        """
        if self.tensors and is_wanted:
            self.tensors.defer_next()
        before = len(self.trace)
        yield
        if len(self.trace) <= before + 1:
            self.wait()

    def wait(self) -> None:
        if self.tensors:
            self.tensors.wait()

    def broadcast(self, message: bytes) -> bytes:
        """Return rank 0's message. The other ranks pass an empty one."""
        return self.gather_messages(self.record(Kind.BROADCAST, 0), message)[0]

    def all_gather_bytes(self, message: bytes) -> list[bytes]:
        """Return every rank's message, in rank order."""
        return self.gather_messages(self.record(Kind.EXCHANGE, 0), message)

    def gather_messages(self, tag: Tag, message: bytes) -> list[bytes]:
        if not self.host:
            return [message]
        if tag.phase == Phase.START:  # Ranks of different releases must be able to tell so.
            return self.host.all_gather_bytes(tag, message)
        return unseal(self.host.all_gather_bytes(tag, seal(message)), self.rank, tag)

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a contiguous float64 tensor over the ranks, in place, and return it."""
        tag = self.record(Kind.SUM, tensor.nbytes)
        if self.tensors:
            self.tensors.all_reduce(tag, tensor)
        return tensor

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return every rank's tensor, stacked in rank order."""
        tag = self.record(Kind.GATHER, tensor.nbytes)
        return self.tensors.all_gather(tag, tensor) if self.tensors else tensor[None]

    def gather_shares(self, shares: torch.Tensor) -> None:
        """Fill in the other ranks' parts of `shares`, which is [ranks, ...] of bytes."""
        tag = self.record(Kind.DISPATCH, shares.nbytes)
        assert self.tensors
        self.tensors.all_gather_in_place(tag, shares, self.rank, range(self.world_size))

    def gather_shards(self, shards: torch.Tensor) -> None:
        """Do the same among the ranks of each replica, so `shards` is [tp_size, ...]."""
        tag, ranks = self.record(Kind.SHARDS, shards.nbytes), self.attention_groups.tp_ranks
        assert self.tensors
        self.tensors.all_gather_in_place(tag, shards, self.rank, ranks(self.rank))

    def all_to_all(self, rows: torch.Tensor, counts: list[int], kind: Kind) -> torch.Tensor:
        """Send each rank in turn its count of `rows`, and return [ranks, own count, width].

        All ranks pass the same `counts`.
        """
        tag = self.record(kind, rows.nbytes)
        assert self.tensors
        return self.tensors.all_to_all(tag, rows, counts, self.rank)

    def gather_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the rows of all attention groups, end to end. Each group has as many.

        A rank keeps its own group's rows as it gave them. So if they are damaged on their way to
        the other groups, the ranks differ, and the cross-check sees that.
        """
        groups = self.attention_groups
        if groups.num_groups == 1:
            return rows
        share = groups.share(len(rows))
        shares = rows.new_zeros(self.world_size, share, *rows.shape[1:])
        mine = rows[self.rank % groups.size * share :][:share]
        shares[self.rank, : len(mine)] = mine
        self.gather_shares(shares.view(self.world_size, -1).view(torch.uint8))
        by_group = shares.view(groups.num_groups, -1, *rows.shape[1:])
        by_group[self.own_group, : len(rows)] = rows
        return by_group[:, : len(rows)].flatten(0, 1).contiguous()

    def own_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """Return this rank's group's part of what has the rows of all groups."""
        count = len(rows) // self.attention_groups.num_groups
        return rows.narrow(0, self.own_group * count, count)

    def reduce_scatter(self, sums: torch.Tensor) -> None:
        """Do what `all_reduce` does, but only `own_rows(sums)` is sure to hold the result."""
        tag = self.record(Kind.COMBINE, sums.nbytes)
        assert self.tensors
        self.tensors.reduce_scatter(tag, sums, self.own_rows(sums))

    def record(self, kind: int, size: int) -> Tag:
        """Add a collective to the trace. A replayed CUDA graph calls this for those it ran."""
        tag = Tag(self._step, self._phase, kind, size)
        self.trace.append(tag)
        self._on_collective(tag)
        return tag
