"""The transport over Gloo's sockets: for start-up, and for ranks that cannot share memory."""

from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from lockstep.collectives.order import LABEL, CollectiveError, Tag, check_order
from lockstep.collectives.transports.base import HostTransport

# Gloo aborts the process when ranks bring different sizes. So every collective opens with a frame
# of one fixed size, which holds the tag and is all that a small message needs.
# Each rank receives every rank's frame, so among many ranks the frames are smaller.
ALL_FRAMES_BYTES, MAX_FRAME_BYTES, MIN_FRAME_BYTES = 49152, 16384, 256


class Gloo(HostTransport):
    name = "gloo"

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._world_size = dist.get_world_size()
        share = ALL_FRAMES_BYTES // self._world_size
        self._inline_bytes = min(max(share, MIN_FRAME_BYTES), MAX_FRAME_BYTES) - LABEL.size

    def all_gather_bytes(self, tag: Tag, message: bytes) -> list[bytes]:
        inline = self._inline_bytes
        frame = LABEL.pack(*tag, len(message)) + message[:inline]
        frames = self._all_gather(tag, frame, LABEL.size + inline)
        labels = [LABEL.unpack_from(frame) for frame in frames]
        check_order([Tag(*label[:-1]) for label in labels])
        lengths = [label[-1] for label in labels]
        messages = [frame[LABEL.size :] for frame in frames]
        if max(lengths[1:], default=0) <= inline < lengths[0]:  # A plan, or rank 0's verdicts.
            rest = _tensor(message[inline:], lengths[0] - inline)
            self._wait(tag, dist.broadcast(rest, 0, async_op=True))
            messages[0] += rest.numpy().tobytes()
        elif max(lengths) > inline:
            rests = self._all_gather(tag, message[inline:], max(lengths) - inline)
            messages = [head + rest for head, rest in zip(messages, rests, strict=True)]
        return [padded[:length] for padded, length in zip(messages, lengths, strict=True)]

    def all_reduce(self, tag: Tag, tensor: torch.Tensor) -> None:
        if tag.size <= self._inline_bytes:
            torch.sum(self.all_gather(tag, tensor), 0, out=tensor)
        else:
            self.all_gather_bytes(tag, b"")  # Only to check the tags.
            self._wait(tag, dist.all_reduce(tensor, async_op=True))

    def all_to_all(
        self, tag: Tag, rows: torch.Tensor, counts: list[int], rank: int
    ) -> torch.Tensor:
        self.all_gather_bytes(tag, b"")  # Only to check the tags.
        received = rows.new_empty(len(counts), counts[rank], rows.shape[1])
        sizes = [counts[rank]] * len(counts), counts
        self._wait(tag, dist.all_to_all_single(received.flatten(0, 1), rows, *sizes, async_op=True))
        return received

    def _all_gather(self, tag: Tag, data: bytes, size: int) -> list[bytes]:
        parts = [torch.empty(size, dtype=torch.uint8) for _ in range(self._world_size)]
        self._wait(tag, dist.all_gather(parts, _tensor(data, size), async_op=True))
        return [part.numpy().tobytes() for part in parts]

    def _wait(self, tag: Tag, work: dist.Work) -> None:
        try:
            work.wait(timedelta(seconds=self.timeout))
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise CollectiveError(
                f"a rank has gone, or did not reach {tag} within {self.timeout:g} s ({reason})"
            ) from None


def _tensor(data: bytes, size: int) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(data.ljust(size, b"\0")), np.uint8))
