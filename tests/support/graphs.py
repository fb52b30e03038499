"""CUDA graphs without a GPU."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

from lockstep.ranks.runner.cuda_graphs import CudaGraphRunner


class Replayed(CudaGraphRunner):
    """Imitates a CUDA graph on the CPU: fixed inputs, fixed outputs, and no Python bookkeeping."""

    replays = 0

    def _capture(self, work):
        result = tree_map(torch.clone, work())

        def replay():
            trace = list(self.group.trace)
            for kept, fresh in zip(tree_leaves(result), tree_leaves(work()), strict=True):
                kept.copy_(fresh)
            self.group.trace = trace
            self.replays += 1

        return replay, result
