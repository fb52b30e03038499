"""The record that goes out to the ranks for each step, and the one that comes back."""

from collections.abc import Iterator

import msgspec

from scheduler.request import Failure


class BlockWrite(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """`count` consecutive rows go to `block`, from its slot `offset` on."""

    block: int
    offset: int
    count: int


class SnapshotWrite(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Keep in `state` the recurrent state that the first `length` tokens leave."""

    length: int
    state: int


class ScheduledSequence(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One sequence's part in a step. Its rows are `tokens`, then `drafts`, from `start` on."""

    request_id: str
    admission: int  # It was the Nth request admitted, counting from 1.
    slot: int
    starts_slot: bool  # It does not go on from what a rank holds in `slot`: it is new, or rewound.
    decoding: bool
    start: int
    tokens: list[int]
    drafts: list[int]
    next_prompt_token: int | None  # The known token after the rows; None when the step picks it.
    new_blocks: list[int]
    writes: list[BlockWrite]
    armed: bool
    num_to_propose: int
    num_prompt_logits: int = 0  # The leading rows whose logits rank 0 wants, to score the prompt.
    initial_state: int = 0  # If fresh, the recurrent state to start from.
    snapshot_writes: list[SnapshotWrite] = []

    @property
    def num_rows(self) -> int:
        return len(self.tokens) + len(self.drafts)

    @property
    def num_logits(self) -> int:
        """How many of the last rows go through the output head."""
        return 1 + len(self.drafts) if self.next_prompt_token is None else 0


class StepPlan(msgspec.Struct, frozen=True):
    """A plan without entries only shows that rank 0 is alive, or with `last`, that it is done."""

    step: int
    entries: list[ScheduledSequence] = []
    shutdown: bool = False

    def with_logits_offsets(self) -> Iterator[tuple[ScheduledSequence, int]]:
        """Each entry, and its first place among the step's scored rows."""
        first = 0
        for entry in self.entries:
            yield entry, first
            first += entry.num_logits


class SequenceResult(msgspec.Struct, frozen=True, gc=False):
    """What the ranks agreed on for one entry. Stop rules have not been applied."""

    tokens: list[int] = []
    drafts: list[int] = []
    failure: Failure | None = None
