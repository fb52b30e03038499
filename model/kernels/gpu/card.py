"""What the kernels' launches need to know of a GPU."""

from typing import NamedTuple

import torch

RESERVED_SHARED_BYTES = 1024  # By CUDA, for each program.


class Card(NamedTuple):
    capability: int  # As in sm_90. It is 0 for Triton's interpreter.
    multiprocessors: int
    shared_bytes: int  # The most that a program may use.

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        """Describe a GPU. Any other device gets few programs, since it runs them one by one."""
        if device.type != "cuda":
            return cls(0, 4, 227 << 10)
        found = torch.cuda.get_device_properties(device)
        shared_bytes = found.shared_memory_per_multiprocessor - RESERVED_SHARED_BYTES
        return cls(10 * found.major + found.minor, found.multi_processor_count, shared_bytes)

    @property
    def is_interpreter(self) -> bool:
        return not self.capability

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89
