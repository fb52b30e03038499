"""Host memory for the CPU kernels."""

import contextlib
import mmap

import torch
from torch import Tensor

from model.kernels.types import Buffer

HUGE_PAGE = 2 << 20
SLAB = 256 << 20
PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
LINE = 64
MAX_VIEWS = 4096


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def deltas(delta: Tensor | None) -> tuple[int, int]:
    """A layer's output as float32 and as float64, of which it is at most one."""
    wide = delta is not None and delta.dtype is torch.float64
    return (0, address(delta)) if wide else (address(delta), 0)


class HugePages:
    """Packs tensors end to end in huge pages: reading them takes far fewer address translations."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._rest):
            memory = mmap.mmap(-1, max(size, SLAB) + HUGE_PAGE, flags=PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # Not every kernel has them.
                memory.madvise(mmap.MADV_HUGEPAGE)
            slab = torch.frombuffer(memory, dtype=torch.uint8)
            self._rest = slab[-slab.data_ptr() % HUGE_PAGE :]
        taken, self._rest = self._rest[:size], self._rest[size + -size % LINE :]
        return taken


class Scratch(dict[tuple[str, int, int, torch.dtype], Tensor]):
    """`scratch[operation, rows, width, dtype]` is the start of that operation's buffer."""

    def __init__(self, buffers: dict[Buffer, Tensor]) -> None:
        super().__init__()
        self.buffers = buffers

    def __missing__(self, key: tuple[str, int, int, torch.dtype]) -> Tensor:
        operation, rows, width, dtype = key
        if len(self) == MAX_VIEWS:
            self.clear()
        self[key] = self.buffers[Buffer(operation, width, dtype)].narrow(0, 0, rows)
        return self[key]
