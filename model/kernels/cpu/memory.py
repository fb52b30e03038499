"""Host memory for the CPU kernels."""

import contextlib
import mmap

import torch
from torch import Tensor

from lockstep.model.kernels.types import Alarm, Buffer

HUGE_PAGE = 2 << 20
SLAB = 256 << 20
MMAP_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
CACHE_LINE = 64
MAX_VIEWS = 4096


def address(tensor: Tensor | None) -> int:
    """Return a tensor's address for the C++ kernels, or a null pointer for None."""
    return 0 if tensor is None else tensor.data_ptr()


def alarm_addresses(alarm: Alarm | None) -> tuple[int, int]:
    """Return the fields of the C++ `Alarm`."""
    return (alarm.rows.data_ptr(), alarm.words.data_ptr()) if alarm else (0, 0)


def delta_addresses(delta: Tensor | None) -> tuple[int, int]:
    """Return a layer output's address as (float32, float64) pointers. At least one is null."""
    is_fp64 = delta is not None and delta.dtype is torch.float64
    return (0, address(delta)) if is_fp64 else (address(delta), 0)


class HugePages:
    """Allocates tensors end to end in huge pages, so that reading them causes few TLB misses."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        """Return `size` bytes, aligned to a cache line."""
        if size > len(self._free):
            memory = mmap.mmap(-1, max(size, SLAB) + HUGE_PAGE, flags=MMAP_FLAGS)
            with contextlib.suppress(AttributeError, OSError):  # Not every OS has huge pages.
                memory.madvise(mmap.MADV_HUGEPAGE)
            slab = torch.frombuffer(memory, dtype=torch.uint8)
            self._free = slab[-slab.data_ptr() % HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE :]
        return taken


class Scratch(dict[tuple[str, int, int, torch.dtype], Tensor]):
    """A cache of views of the reserved output buffers.

    `scratch[operation, rows, width, dtype]` is the first `rows` rows of that operation's buffer.
    """

    def __init__(self, buffers: dict[Buffer, Tensor]) -> None:
        super().__init__()
        self.buffers = buffers

    def __missing__(self, key: tuple[str, int, int, torch.dtype]) -> Tensor:
        operation, rows, width, dtype = key
        if len(self) == MAX_VIEWS:
            self.clear()
        self[key] = self.buffers[Buffer(operation, width, dtype)].narrow(0, 0, rows)
        return self[key]
