"""The record that goes out to the ranks for each step, and the one that comes back."""

from collections.abc import Iterator

import msgspec

from scheduler.request import Failure


class Write(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """`count` consecutive rows go to `block`, from its slot `offset` on."""

    block: int
    offset: int
    count: int


class Save(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Keep in `state` the recurrent state that the first `length` tokens leave."""

    length: int
    state: int


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One sequence's part in a step. Its rows are `tokens`, then `drafts`, from `start` on."""

    request: str
    admission: int  # It was the Nth request admitted, counting from 1.
    slot: int
    fresh: bool  # It does not go on from what a rank holds in `slot`: it is new, or rewound.
    decoding: bool
    start: int
    tokens: list[int]
    drafts: list[int]
    following: int | None  # The known token after the rows; None when the step picks it.
    blocks: list[int]
    writes: list[Write]
    armed: bool
    propose: int
    prompt_rows: int = 0  # The leading rows whose logits rank 0 wants, to score the prompt.
    source: int = 0  # If fresh, the recurrent state to start from.
    saves: list[Save] = []

    @property
    def rows(self) -> int:
        return len(self.tokens) + len(self.drafts)

    @property
    def scored(self) -> int:
        """How many of the last rows go through the output head."""
        return 1 + len(self.drafts) if self.following is None else 0


class StepPlan(msgspec.Struct, frozen=True):
    """A plan without entries only shows that rank 0 is alive, or with `last`, that it is done."""

    step: int
    entries: list[Entry] = []
    last: bool = False

    def with_first_picks(self) -> Iterator[tuple[Entry, int]]:
        """Each entry, and its first place among the step's scored rows."""
        first = 0
        for entry in self.entries:
            yield entry, first
            first += entry.scored


class Outcome(msgspec.Struct, frozen=True, gc=False):
    """What the ranks agreed on for one entry. Stop rules have not been applied."""

    tokens: list[int] = []
    drafts: list[int] = []
    failure: Failure | None = None
