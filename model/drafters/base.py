"""What the step asks of a drafter that runs on the device."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from model.batch import QUERY_TILE_ROWS, AttentionMetadata, Batch, SequenceRows, Verdicts
from model.footprint import Footprint
from model.layers.stack import Layer


class ForwardOutput(NamedTuple):
    """What the model's own pass leaves, for every planned row."""

    residual: Tensor  # The final residual stream...
    hidden: Tensor  # ...and its norm.
    aux_hidden_states: list[Tensor]  # The outputs of the layers that the drafter `taps`.


class Drafter(ABC):
    """Verdicts change values only. Shapes and collectives follow from the plan, so ranks that
    disagree still get through a drafter together."""

    @property
    def layers(self) -> list[Layer]:
        """Those with a cache or experts of their own."""
        return []

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return ()

    @abstractmethod
    def __call__(self, forward: ForwardOutput, batch: Batch, verdicts: Verdicts) -> list[Tensor]:
        """One [sequences] tensor of drafts for each depth; -1 where a draft failed."""

    @abstractmethod
    def update_cache(self, forward: ForwardOutput, batch: Batch, verdicts: Verdicts) -> None:
        """The least that lets it draft again in a later step."""

    @abstractmethod
    def footprint(self) -> Footprint: ...


def rows_ahead(batch: Batch, tokens: Tensor, first: Tensor, depth: int) -> AttentionMetadata:
    """`tokens` is [sequences, rows], from each sequence's position `first` on.

    A row is masked if it has no block, or if its sequence wants no draft of that depth.
    """
    rows, size, (sequences, count) = batch.metadata, batch.block_size, tokens.shape

    def steps(*bounds: int) -> Tensor:
        return torch.arange(*bounds, dtype=torch.int32, device=tokens.device)

    positions = first[:, None] + steps(count)
    wanted = (depth < batch.num_to_propose)[:, None] & (positions < batch.capacity[:, None])
    positions = positions.where(wanted, -1).flatten()
    owners = steps(sequences * count) // count
    tables, safe = rows.block_table_offsets[batch.last_known_row][owners], positions.clamp(min=0)
    offsets = steps(0, count, QUERY_TILE_ROWS)
    firsts = steps(sequences)[:, None] * count + offsets
    lengths = (count - offsets).clamp(max=QUERY_TILE_ROWS).expand_as(firsts)
    return AttentionMetadata(
        tokens=tokens.flatten(),
        positions=positions,
        slot_mapping=rows.block_tables[tables + safe // size] * size + safe % size,
        block_table_offsets=tables,
        sequence_ids=owners,
        query_tiles=torch.stack([firsts, lengths], 2).view(-1, 2),
        block_tables=rows.block_tables,
        sequences=[
            SequenceRows(range(n * count, (n + 1) * count), r.block_table)
            for n, r in enumerate(rows.sequences)
        ],
    )
