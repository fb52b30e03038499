"""The interface of a drafter that runs on the device."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.model.batch import QUERY_TILE_ROWS, AttentionMetadata, Batch, Verdicts
from lockstep.model.footprint import Footprint
from lockstep.model.layers.stack import Layer


class ForwardOutput(NamedTuple):
    """What the model's forward pass gives, for every row of the step."""

    residual: Tensor  # After the last layer.
    hidden: Tensor  # The residual after the final norm.
    aux_hidden_states: list[Tensor]  # The outputs of the drafter's `aux_layers`.


class Drafter(ABC):
    """Proposes the tokens that the next step verifies.

    Verdicts may change only values. Shapes and collectives must follow from the plan alone, so
    that ranks which disagree still get through the drafter together.
    """

    @property
    def layers(self) -> list[Layer]:
        """The drafter's layers that have a cache or experts of their own."""
        return []

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """The indices of the model's layers whose outputs the drafter reads."""
        return ()

    @abstractmethod
    def __call__(self, forward: ForwardOutput, batch: Batch, verdicts: Verdicts) -> list[Tensor]:
        """Return one [sequences] tensor of drafts for each depth, with -1 where a draft failed."""

    @abstractmethod
    def update_cache(self, forward: ForwardOutput, batch: Batch, verdicts: Verdicts) -> None:
        """In a step without drafts, do the least that lets a later step draft again."""

    @abstractmethod
    def footprint(self) -> Footprint:
        """Return the memory that it needs beside its weights."""


def lookahead_metadata(
    batch: Batch, tokens: Tensor, first_positions: Tensor, depth: int
) -> AttentionMetadata:
    """Describe rows past each sequence's end, without reading anything on the host.

    `tokens` is [sequences, rows], and each sequence's rows start at its `first_positions`. A row
    is masked if it has no KV block, or if its sequence wants no draft at this `depth`.
    """
    metadata, block_size = batch.metadata, batch.block_size
    num_sequences, num_rows = tokens.shape

    def arange(*bounds: int) -> Tensor:
        return torch.arange(*bounds, dtype=torch.int32, device=tokens.device)

    positions = first_positions[:, None] + arange(num_rows)
    wanted = (depth < batch.num_to_propose)[:, None] & (positions < batch.capacity[:, None])
    positions = positions.where(wanted, -1).flatten()
    sequence_ids = arange(num_sequences * num_rows) // num_rows

    table_offsets = metadata.block_table_offsets[batch.last_known_row][sequence_ids]
    clamped = positions.clamp(min=0)
    blocks = metadata.block_tables[table_offsets + clamped // block_size]

    tile_offsets = arange(0, num_rows, QUERY_TILE_ROWS)
    tile_starts = arange(num_sequences)[:, None] * num_rows + tile_offsets
    tile_lengths = (num_rows - tile_offsets).clamp(max=QUERY_TILE_ROWS).expand_as(tile_starts)
    sequences = metadata.sequences.copy()
    sequences[:, 0], sequences[:, 1] = np.arange(len(sequences)) * num_rows, num_rows
    return AttentionMetadata(
        tokens=tokens.flatten(),
        positions=positions,
        slot_mapping=blocks * block_size + clamped % block_size,
        block_table_offsets=table_offsets,
        sequence_ids=sequence_ids,
        query_tiles=torch.stack([tile_starts, tile_lengths], 2).view(-1, 2),
        block_tables=metadata.block_tables,
        sequences=sequences,
    )
