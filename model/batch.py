"""A step's rows and sequences, as int32 tensors on the device."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

QUERY_TILE_ROWS = 16


class SequenceRows(NamedTuple):
    """One sequence's rows, and its block table's place in `AttentionMetadata.blocks`. Known on the host."""

    rows: range
    block_table: range


@dataclass(frozen=True)
class RecurrentMetadata:
    """How recurrent layers walk each sequence's rows, from stop to stop.

    A state is a place in the layers' pools. Where those hold float16, a stage is one of two
    float32 places that carry a prompt's state between its chunks. -1 means none.
    """

    sequences: Tensor  # [sequences, 4] first row, stage to start from, first stop, first position
    initial_states: Tensor  # [sequences] the state to start from
    num_writes: Tensor  # [sequences] how many stops; with none, the sequence is left alone
    # [stops, 4] the row that it comes before, the state and the stage to write, and whether the
    # walk goes on from the state as it is stored.
    state_writes: Tensor


@dataclass(frozen=True)
class AttentionMetadata:
    """A row at position -1 is masked: it attends to nothing, caches nothing and uses no expert."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slot_mapping: Tensor  # [rows] block * block_size + offset
    block_table_offsets: Tensor  # [rows] where the row's block table starts in `blocks`
    sequence_ids: Tensor  # [rows] the row's sequence
    query_tiles: Tensor  # [spans, 2] first row and count: at most SPAN_ROWS rows of one sequence
    block_tables: Tensor  # The block tables, end to end.
    sequences: list[SequenceRows]
    recurrent: RecurrentMetadata | None = None  # For a model with recurrent layers.
    replay_rows: Tensor | None = None  # The drafts' rows, if those layers replay accepted drafts.
    visible_until: Tensor | None = None  # [rows] the last position that each sees, if not its own

    @property
    def last_visible(self) -> Tensor:
        return self.positions if self.visible_until is None else self.visible_until


@dataclass(frozen=True)
class Batch:
    metadata: AttentionMetadata
    logits_indices: Tensor  # [picks] the rows that go through the output head
    # Each of these is [sequences].
    last_known_row: Tensor  # The last row that is not a draft.
    first_logits_index: Tensor  # That row's place in `scored`, or -1 while the prompt goes on...
    next_prompt_token: Tensor  # ...in which case this is its next token.
    num_drafts: Tensor
    num_to_propose: Tensor
    capacity: Tensor  # Positions that its block table has room for.
    max_drafts: int
    max_proposed: int
    block_size: int
    rollback: RecurrentMetadata | None = (
        None  # What the verdicts complete into a commit: see `Decoder.commit`.
    )


class Verdicts(NamedTuple):
    """Each is [sequences], and stays on the device until the step's exchange."""

    accepted: Tensor
    next_token: Tensor
    position: Tensor
