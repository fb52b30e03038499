"""The rank's own copy of every running sequence's block table.

A long context has thousands of blocks, so a plan carries only those that are new to the ranks.
"""

from array import array

import torch

from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.step_plan import StepPlan


class BlockTables:
    """One row of block ids for each slot, end to end in one device tensor that never moves.

    CUDA graphs and replayed CPU calls both hold the tensor's address.
    """

    def __init__(self, num_slots: int, blocks_per_slot: int, device: torch.device) -> None:
        self.tensor = torch.zeros(num_slots * blocks_per_slot, dtype=torch.int32, device=device)
        self._blocks_per_slot = blocks_per_slot
        self._lengths = [0] * num_slots

    @classmethod
    def for_config(cls, config: SchedulerConfig, device: torch.device) -> "BlockTables":
        return cls(config.max_batch_size, -(-config.max_seq_len // config.block_size), device)

    def span(self, slot: int) -> range:
        """Return where the slot's blocks are in `tensor`."""
        first = slot * self._blocks_per_slot
        return range(first, first + self._lengths[slot])

    def update(self, plan: StepPlan) -> None:
        """Append the plan's new blocks, with at most one copy to the device."""
        indexes, blocks = array("q"), array("q")
        for entry in plan.entries:
            if entry.starts_slot:
                self._lengths[entry.slot] = 0
            if entry.new_blocks:
                end = self.span(entry.slot).stop
                indexes.extend(range(end, end + len(entry.new_blocks)))
                blocks.fromlist(entry.new_blocks)
                self._lengths[entry.slot] += len(entry.new_blocks)
        if indexes:
            both = torch.frombuffer(indexes + blocks, dtype=torch.int64).view(2, -1)
            both = both.to(self.tensor.device, non_blocking=True)
            self.tensor.index_copy_(0, both[0], both[1].int())
