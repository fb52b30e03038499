"""The rank's own copy of the block tables of its attention group's slots."""

import numpy as np
import torch
from torch import Tensor

from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.step_plan import StepPlan, int32s


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device, which takes pinned memory on a GPU."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class BlockTables:
    """One row of block ids for each slot, end to end in one device tensor that never moves.

    CUDA graphs and replayed CPU calls both hold the tensor's address.
    """

    def __init__(self, config: SchedulerConfig, group: int, device: torch.device) -> None:
        self._blocks_per_slot = -(-config.max_seq_len // config.block_size)
        self._slots = config.slots_of(group)
        self.on_host = np.zeros(config.max_batch_size * self._blocks_per_slot, np.int32)
        self.tensor = torch.from_numpy(self.on_host).to(device)  # On a CPU they are one.

    def offsets(self, slots: np.ndarray) -> np.ndarray:
        """Return where these slots' tables start."""
        return np.asarray((slots - self._slots.start) * self._blocks_per_slot)

    def update(self, plan: StepPlan) -> None:
        """Put in the plan's new blocks, with at most one copy to the device."""
        if not plan.new_blocks:
            return
        slots, places, blocks = int32s(plan.new_blocks).reshape(-1, 3).T
        is_own = (slots >= self._slots.start) & (slots < self._slots.stop)
        indexes, blocks = (self.offsets(slots) + places)[is_own], blocks[is_own]
        self.on_host[indexes] = blocks
        if self.tensor.device.type != "cpu" and len(blocks):
            both = to_device(torch.from_numpy(np.stack([indexes, blocks])), self.tensor.device)
            self.tensor[both[0]] = both[1]
