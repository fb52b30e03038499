"""Allocates outputs and launches the Triton kernels for sampling."""

import torch
from torch import Tensor

from lockstep.model.kernels.gpu.grids import ceil_div
from lockstep.model.kernels.gpu.launcher import Launcher
from lockstep.model.kernels.gpu.triton import sampling as kernels
from lockstep.model.kernels.interface import SamplingKernels
from lockstep.model.kernels.sampling_types import SamplingTables, Score

# One program reads a whole row several times, so it gets many threads.
ROW_WARPS = 16


class TritonSamplingKernels(SamplingKernels):
    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def process_logits(self, logits: Tensor, settings: Tensor, tables: SamplingTables) -> Tensor:
        (num_rows, vocab_size), out = logits.shape, torch.empty_like(logits)
        self._launch(
            kernels.process_logits,
            (num_rows, ceil_div(vocab_size, kernels.TILE_LOGITS)),
            out,
            logits,
            settings,
            tables.counts,
            tables.biases,
            tables.tokens,
            tables.masks,
            vocab_size,
        )
        return out

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        num_rows, vocab_size = logits.shape
        out = logits.new_empty(num_rows, dtype=torch.int32)
        self._launch(
            kernels.sample, (num_rows,), out, logits, settings, vocab_size, num_warps=ROW_WARPS
        )
        return out

    def temper(self, logits: Tensor, settings: Tensor) -> Tensor:
        (num_rows, vocab_size), out = logits.shape, torch.empty_like(logits)
        self._launch(
            kernels.temper, (num_rows,), out, logits, settings, vocab_size, num_warps=ROW_WARPS
        )
        return out

    def score_tokens(self, logits: Tensor, tokens: Tensor, num_top: int) -> Tensor:
        num_rows, vocab_size = logits.shape
        out = logits.new_empty(num_rows, Score.TOP_KEYS + num_top, dtype=torch.int64)
        arguments = out, logits, tokens, num_top, vocab_size
        self._launch(kernels.score_tokens, (num_rows,), *arguments, num_warps=ROW_WARPS)
        return out
