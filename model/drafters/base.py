"""What the step asks of a drafter that runs on the device."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from model.batch import SPAN_ROWS, Batch, Rows, Run, Verdicts
from model.footprint import Footprint
from model.layers.stack import Layer


class Forward(NamedTuple):
    """What the model's own pass leaves, for every planned row."""

    stream: Tensor  # The final residual stream...
    hidden: Tensor  # ...and its norm.
    tapped: list[Tensor]  # The outputs of the layers that the drafter `taps`.


class Drafter(ABC):
    """Verdicts change values only. Shapes and collectives follow from the plan, so ranks that
    disagree still get through a drafter together."""

    @property
    def layers(self) -> list[Layer]:
        """Those with a cache or experts of their own."""
        return []

    @property
    def taps(self) -> tuple[int, ...]:
        return ()

    @abstractmethod
    def __call__(self, forward: Forward, batch: Batch, verdicts: Verdicts) -> list[Tensor]:
        """One [sequences] tensor of drafts for each depth; -1 where a draft failed."""

    @abstractmethod
    def keep_up(self, forward: Forward, batch: Batch, verdicts: Verdicts) -> None:
        """The least that lets it draft again in a later step."""

    @abstractmethod
    def footprint(self) -> Footprint: ...


def rows_ahead(batch: Batch, tokens: Tensor, first: Tensor, depth: int) -> Rows:
    """`tokens` is [sequences, rows], from each sequence's position `first` on.

    A row is masked if it has no block, or if its sequence wants no draft of that depth.
    """
    rows, size, (sequences, count) = batch.rows, batch.block_size, tokens.shape

    def steps(*bounds: int) -> Tensor:
        return torch.arange(*bounds, dtype=torch.int32, device=tokens.device)

    positions = first[:, None] + steps(count)
    wanted = (depth < batch.propose)[:, None] & (positions < batch.capacity[:, None])
    positions = positions.where(wanted, -1).flatten()
    owners = steps(sequences * count) // count
    tables, safe = rows.tables[batch.last_known][owners], positions.clamp(min=0)
    offsets = steps(0, count, SPAN_ROWS)
    firsts = steps(sequences)[:, None] * count + offsets
    lengths = (count - offsets).clamp(max=SPAN_ROWS).expand_as(firsts)
    return Rows(
        tokens=tokens.flatten(),
        positions=positions,
        slots=rows.blocks[tables + safe // size] * size + safe % size,
        tables=tables,
        owners=owners,
        spans=torch.stack([firsts, lengths], 2).view(-1, 2),
        blocks=rows.blocks,
        runs=[Run(range(n * count, (n + 1) * count), r.table) for n, r in enumerate(rows.runs)],
    )
