"""Sampling on a CPU. csrc/sampling.h has the arithmetic."""

from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.model.kernels.interface import SamplingKernels
from lockstep.model.kernels.sampling_types import SamplingTables, Score


class CpuSamplingKernels(SamplingKernels):
    def __init__(self, kernels: dict[str, Callable[..., None]]) -> None:
        self._kernels = kernels

    def process_logits(self, logits: Tensor, settings: Tensor, tables: SamplingTables) -> Tensor:
        out = torch.empty_like(logits)
        tensors = out, logits, settings, tables.counts, tables.biases, tables.tokens, tables.masks
        self._kernels["process_logits"](*map(Tensor.data_ptr, tensors), *logits.shape)
        return out

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        out = torch.empty(len(logits), dtype=torch.int32)
        self._kernels["sample"](*map(Tensor.data_ptr, (out, logits, settings)), *logits.shape)
        return out

    def temper(self, logits: Tensor, settings: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        self._kernels["temper"](*map(Tensor.data_ptr, (out, logits, settings)), *logits.shape)
        return out

    def score_tokens(self, logits: Tensor, tokens: Tensor, num_top: int) -> Tensor:
        out = torch.empty(len(logits), Score.TOP_KEYS + num_top, dtype=torch.int64)
        addresses = map(Tensor.data_ptr, (out, logits, tokens))
        self._kernels["score_tokens"](*addresses, *logits.shape, num_top)
        return out
