"""The interface of a mixer: a layer that carries information from token to token."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from model.batch import AttentionMetadata, RecurrentMetadata
from model.footprint import Footprint


@dataclass(frozen=True)
class Pools:
    """How much of each kind of state to make room for."""

    blocks: int
    block_size: int
    positions: int
    states: int = 0
    h_dtype: torch.dtype = torch.float32
    replay_rows: int = 0


class Mixer(ABC):
    recordable: ClassVar[bool] = False  # See `Kernels.repeated`.

    @abstractmethod
    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor: ...

    @abstractmethod
    def footprint(self) -> Footprint: ...

    @abstractmethod
    def allocate(self, pools: Pools) -> None: ...

    @abstractmethod
    def commit(self, metadata: RecurrentMetadata) -> None:
        """Leave each sequence's state as it was after its last accepted row."""

    @abstractmethod
    def corrupt(self, block: int, state: int) -> None:
        """Corrupt what is kept in that block or that state, for a drill."""
