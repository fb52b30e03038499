"""The inputs of one step, as int32 tensors on the device.

A row is one token that goes through the model. The rows of all sequences stand end to end.
"""

import enum
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

QUERY_TILE_ROWS = 16  # The most rows that attention handles together.


class Patch(enum.IntEnum):
    """Describes an input that depends on a verdict which is still on the device.

    Its value is BASE, plus the result at SOURCE clamped between 0 and BOUND.
    """

    TARGET = 0  # Its index among the inputs.
    SOURCE = 1
    BASE = 2
    BOUND = 3
    # Unless it is -1, the value is a position, and the input is its place by the block table here.
    TABLE = 4


@dataclass(frozen=True)
class RecurrentMetadata:
    """Tells recurrent layers which state each sequence starts from, and where to write states.

    A state is an index into the layers' state pools. If those hold float16, one of two float32
    buffers carries a prompt's h from step to step. An index of -1 means none.
    """

    # [sequences, 4]: first row, float32 buffer to start from, first state write, first position.
    sequences: Tensor
    initial_states: Tensor  # [sequences]: the state to start from.
    num_writes: Tensor  # [sequences]: its state writes. A sequence with none is left alone.
    # [writes, 4]: the row that the write comes before, the state and the float32 buffer to write,
    # and whether the scan goes on from the state as it was stored.
    state_writes: Tensor
    alarm_rows: Tensor  # [sequences]: the row of the step for which a wrong state is reported.


@dataclass(frozen=True)
class AttentionMetadata:
    """What the layers need to know of the rows.

    A row at position -1 is masked: it attends to nothing, caches nothing and uses no expert.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slot_mapping: Tensor  # [rows]: its place in the KV cache, block * block_size + offset.
    block_table_offsets: Tensor  # [rows]: where its block table starts in `block_tables`.
    sequence_ids: Tensor  # [rows]: its sequence's index in the batch.
    # [tiles, 2]: first row and row count. A tile is up to QUERY_TILE_ROWS rows of one sequence.
    query_tiles: Tensor
    block_tables: Tensor  # All block tables, end to end.
    # [sequences, 4], on the host: first row, row count, and its block table's offset and length.
    sequences: np.ndarray
    recurrent: RecurrentMetadata | None = None  # Only for a model with recurrent layers.
    replay_rows: Tensor | None = None  # The drafts' rows, if those layers replay accepted drafts.
    visible_until: Tensor | None = None  # [rows]: set only if attention is not causal.
    routed_return: bool = False  # Whether the experts' outputs come back one by one.
    is_half: bool = False  # Whether these rows take turns with the step's others.
    first_row: int = 0  # Among the step's. Only a second half has another than 0.

    @property
    def last_visible(self) -> Tensor:
        """The last position that each row attends to."""
        return self.positions if self.visible_until is None else self.visible_until


@dataclass(frozen=True)
class Batch:
    """A step's rows, with what it takes to verify their drafts and to propose the next ones."""

    metadata: AttentionMetadata
    logits_indices: Tensor  # The rows that go through the LM head.

    # Each of these six is [sequences].
    last_known_row: Tensor  # The last row that is not a draft.
    first_logits_index: Tensor  # That row's place in `logits_indices`; -1 in mid-prompt.
    next_prompt_token: Tensor  # In mid-prompt, the token that follows the step's rows.
    num_drafts: Tensor
    num_to_propose: Tensor
    capacity: Tensor  # The positions that its block table has room for.

    max_drafts: int
    max_proposed: int
    block_size: int
    # How to take rejected drafts out of recurrent state. `Decoder.commit` completes it.
    rollback: RecurrentMetadata | None = None
    # With several attention groups, the above is this rank's group's part of the step.
    all_groups: "AllGroups | None" = None

    def with_routed_return(self) -> "Batch":
        return replace(self, metadata=replace(self.metadata, routed_return=True))

    @property
    def whole(self) -> "Batch":
        """The sequences of all groups, which every rank samples for and gives verdicts on."""
        return self.all_groups.batch if self.all_groups else self


@dataclass(frozen=True)
class AllGroups:
    """A step of several attention groups, in which each group is padded to the same shape."""

    # Its rows are those of all groups with their padding, end to end. Its sequences and logits are
    # the plan's, followed by padding. It has no cache: only what sampling and verdicts read is set.
    batch: Batch
    # Where each of its logits, and of its sequences, is among those of the padded groups.
    logits_places: Tensor
    sequence_places: Tensor
    own_sequences: Tensor  # Where each of this rank's group's sequences is among its sequences.


class Verdicts(NamedTuple):
    """The outcome of verification. Each is [sequences], and on the device until the exchange."""

    accepted: Tensor  # How many drafts were accepted.
    next_token: Tensor
    position: Tensor  # The position of `next_token`.
