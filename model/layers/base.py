"""The interface of a mixer: a layer that carries information from token to token."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata, RecurrentMetadata
from lockstep.model.footprint import Footprint
from lockstep.model.kernels.types import Alarm


@dataclass(frozen=True)
class Pools:
    """How much of each kind of state to make room for."""

    blocks: int  # KV blocks. Each layer adds one more, to which masked rows write.
    block_size: int
    positions: int  # The most that one sequence can have.
    states: int = 0  # Recurrent states, with all their snapshots.
    h_dtype: torch.dtype = torch.float32  # Of the recurrent state matrices.
    replay_rows: int = 0  # The draft rows that are kept in a step, in order to replay them.


class Mixer(ABC):
    """Attention or a recurrent layer. Each declares, allocates and rolls back its own state.

    A call may touch tensors only through the kernels, as `Kernels.run_recorded` requires.
    """

    alarm: Alarm | None = None  # A drafter's own layers have none.

    @abstractmethod
    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Return the layer's output for the normalised rows `x`, and add them to its state."""

    @abstractmethod
    def footprint(self) -> Footprint:
        """Return the memory that it needs beside its weights."""

    @abstractmethod
    def allocate(self, pools: Pools) -> None:
        """Allocate its caches and state, which must take what `footprint` declares."""

    @abstractmethod
    def commit(self, metadata: RecurrentMetadata) -> None:
        """Leave each sequence's state as it was after its last accepted row."""

    @abstractmethod
    def stored(self, block: int, state: int) -> list[Tensor]:
        """Return views of what it keeps in that KV block and that state, for injecting faults."""

    def start_checks(self, alarm: Alarm) -> None:
        """From now on, check its caches and state as they are read, and attention's products."""
        self.alarm = alarm

    def position_tables(self) -> list[Tensor]:
        """Return the tables that `allocate` has filled, which have a row for each position."""
        return []
