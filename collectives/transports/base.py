"""The interfaces that transports implement."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from lockstep.collectives.order import Tag


class TensorTransport(ABC):
    name: str

    @property
    def sent_words(self) -> int | None:
        """The sum of the 64-bit words that this rank has put into all-reduces, modulo 2**64.

        Each also adds the square of its two halves' XOR, so that flips in two words do not cancel.

        A damaged part reaches all ranks alike, so only this can show whose part it was. A transport
        that cannot tell returns None.
        """
        return None

    @abstractmethod
    def set_timeout(self, seconds: float) -> None: ...

    def defer_next(self) -> None:  # noqa: B027
        """Let the next collective run beside what follows it, until `wait` or the one after."""

    def wait(self) -> None:  # noqa: B027
        """Have all that follows wait for a deferred collective. A host's have always ended."""

    @abstractmethod
    def all_reduce(self, tag: Tag, tensor: torch.Tensor) -> None:
        """Replace a contiguous float64 tensor by its sum over the ranks, the same on each."""

    @abstractmethod
    def all_gather(self, tag: Tag, tensor: torch.Tensor) -> torch.Tensor:
        """Return every rank's contiguous tensor, stacked in rank order."""

    def all_gather_in_place(self, tag: Tag, stacked: torch.Tensor, rank: int, among: range) -> None:
        """Send this rank's part of `stacked`, which has one for each rank `among`, and fill it in.

        All ranks call this together, each among as many. Its own part is left as it was sent.
        """
        stacked.copy_(self.all_gather(tag, stacked[rank - among.start])[among.start : among.stop])

    def all_to_all(
        self, tag: Tag, rows: torch.Tensor, counts: list[int], rank: int
    ) -> torch.Tensor:
        """See `Group.all_to_all`."""
        return self.all_gather(tag, rows).narrow(1, sum(counts[:rank]), counts[rank]).contiguous()

    def reduce_scatter(self, tag: Tag, tensor: torch.Tensor, own: torch.Tensor) -> None:
        """Sum `tensor` over the ranks, at least in `own`, which is one of its equal parts."""
        self.all_reduce(tag, tensor)


class HostTransport(TensorTransport):
    """Carries data in host memory and checks each collective's tag. No wait outlasts `timeout`."""

    timeout: float

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds

    def exited_ranks(self) -> list[int]:
        """List the ranks that are known to have exited."""
        return []

    @abstractmethod
    def all_gather_bytes(self, tag: Tag, message: bytes) -> list[bytes]:
        """Return every rank's message, in rank order. Their lengths may differ."""

    def all_gather(self, tag: Tag, tensor: torch.Tensor) -> torch.Tensor:
        mine = tensor.numpy()
        everyone = np.frombuffer(
            bytearray().join(self.all_gather_bytes(tag, mine.tobytes())), mine.dtype
        )
        return torch.from_numpy(everyone.reshape(-1, *mine.shape))
