"""Host memory for the CPU kernels."""

import contextlib
import mmap
import sys

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
SLAB = 256 << 20
PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
# Linux's MAP_NORESERVE. Logits for the largest step would be gigabytes that are never touched.
UNRESERVED = 0x4000 if sys.platform == "linux" else 0


class HugePages:
    """Packs weights end to end in huge pages: reading them takes far fewer address translations."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        """`size` is a multiple of a cache line."""
        if size > len(self._rest):
            memory = mmap.mmap(-1, max(size, SLAB) + HUGE_PAGE, flags=PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # Not every kernel has them.
                memory.madvise(mmap.MADV_HUGEPAGE)
            slab = torch.frombuffer(memory, dtype=torch.uint8)
            self._rest = slab[-slab.data_ptr() % HUGE_PAGE :]
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken


class Scratch(dict[tuple[str, int, int, torch.dtype], Tensor]):
    """`scratch[operation, rows, width, dtype]` is the start of that operation's buffer.

    Each buffer is made once, at warm-up, with room for the largest step. Its pages cost memory
    only once a step has reached them.
    """

    def __init__(self, max_rows: int) -> None:
        super().__init__()
        self._max_rows = max_rows
        self._buffers: dict[tuple[str, int, torch.dtype], Tensor] = {}

    def __missing__(self, key: tuple[str, int, int, torch.dtype]) -> Tensor:
        operation, rows, width, dtype = key
        if (operation, width, dtype) not in self._buffers:
            size = self._max_rows * width * dtype.itemsize
            memory = mmap.mmap(-1, size, flags=PRIVATE | UNRESERVED)
            self._buffers[operation, width, dtype] = torch.frombuffer(memory, dtype=dtype).view(
                -1, width
            )
        self[key] = self._buffers[operation, width, dtype].narrow(0, 0, rows)
        return self[key]
