"""Launches Triton kernels on one device's stream."""

from typing import Any

import torch
from torch import Tensor

from lockstep.model.kernels.gpu.card import Card
from lockstep.model.kernels.interface import BufferGuards
from lockstep.model.kernels.types import Alarm

# With multiply-add fusion off, an expression rounds in the same way in every kernel.
OPTIONS = {"enable_fp_fusion": False}
NUM_COUNTERS = 1 << 18


def alarm_tensors(alarm: Alarm | None) -> tuple[Tensor | None, Tensor | None]:
    """Return a kernel's arguments `alarms` and `words`."""
    return (alarm.rows, alarm.words) if alarm else (None, None)


class CheapChecks(BufferGuards):
    """Has the cheap operations computed twice. The buffers between them are not guarded."""

    @property
    def tensors(self) -> tuple[Tensor | None, Tensor | None]:
        """Those kernels' first arguments."""
        return alarm_tensors(self.alarm)


class Launcher:
    """Every launch goes through here, so that tests can record them."""

    def __init__(self, device: torch.device, card: Card | None = None) -> None:
        self.device = device
        self.card = card or Card.of(device)
        # For `arrives_last`. Each launch leaves them at 0, so all launches share them.
        self.counters = torch.zeros(NUM_COUNTERS, dtype=torch.int32, device=device)

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        kernel[grid](*arguments, **options, **OPTIONS)
