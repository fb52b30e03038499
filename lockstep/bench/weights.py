"""A checkpoint of random weights at any size, which needs neither a download nor a disk."""

import zlib
from pathlib import Path

import torch
from torch import Tensor

from lockstep.model.loading.checkpoint import Checkpoint
from lockstep.model.quantization.formats import FLOATS


class RandomCheckpoint(Checkpoint):
    """Makes up each tensor that is asked for. Its name is the seed, so all ranks agree."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        super().__init__(folder)
        self._device = device

    def _open_folder(self) -> None:
        self._index = {}

    def check(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
        """Accept any name, shape and type."""

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        part: int | slice = slice(None),
        dtypes: tuple[str, ...] = FLOATS,
    ) -> Tensor:
        if len(shape) == 1:
            return torch.full(shape, float("norm" in name), device=self._device)[part]
        torch.manual_seed(zlib.crc32(name.encode()))
        # Small outputs keep rows distinct through the layers, so that they spread over the experts.
        scale = 1.0 if "embed_tokens" in name else 0.3 * shape[-1] ** -0.5
        return torch.empty(shape, dtype=torch.bfloat16, device=self._device).normal_(0, scale)[part]
