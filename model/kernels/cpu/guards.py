"""Guards the buffers between the CPU kernels. csrc/guards.h has the arithmetic."""

from collections.abc import Callable

from torch import Tensor

from lockstep.model.kernels.cpu.memory import alarm_addresses
from lockstep.model.kernels.interface import BufferGuards
from lockstep.model.kernels.types import Alarm


class CpuBufferGuards(BufferGuards):
    def __init__(self, kernels: dict[str, Callable[..., None]]) -> None:
        self._kernels = kernels
        self._guarded: list[Tensor] = []  # They must not be freed meanwhile.

    def begin(self, residual: Tensor) -> None:
        self._kernels["end_guards"](False)
        self._guarded = [residual]

    def report_to(self, alarm: Alarm) -> None:
        self._kernels["guard_buffers"](*alarm_addresses(alarm))

    def add(self, rows: Tensor) -> None:
        self._guarded.append(rows)
        self._kernels["guard_rows"](*_extent(rows))

    def release(self, rows: Tensor) -> None:
        self._kernels["release_rows"](*_extent(rows))

    def end(self) -> None:
        self._kernels["end_guards"](True)
        self._guarded = []


def _extent(rows: Tensor) -> tuple[int, int, int]:
    count, width = rows.shape
    return rows.data_ptr(), count, width * rows.itemsize
