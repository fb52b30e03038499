"""The plan that goes out to the ranks for each step, and the results that come back.

A plan holds no decoded token, since it may be made before the step ahead of it has ended. Each rank
takes those from its own verdicts.
"""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

from lockstep.scheduler.commands import Command
from lockstep.scheduler.request import ErrorCode, Failure, SamplingParams, TokenLogprobs

# Stands for a token or a draft that was computed from values that are not finite.
INVALID = -1
SAMPLES = -1  # In place of a `next_prompt_token`.
# An entry's flags.
DECODING = 1  # Its one token is the one that its last step gave. Otherwise the plan has its tokens.
ARMED = 2
SCORES_PROMPT = 4  # Its tokens need log-probabilities.
REPLAYS = 8  # Some of its rows are sampled as those of an answer: see `SamplingParams`.


class Entries(NamedTuple):
    """A plan's entries, one for each sequence, as columns of int32. Or one entry, as integers.

    An entry's rows are its tokens and then its drafts.
    """

    slot: Any  # The slots of all attention groups are numbered together.
    admission: Any  # It was the Nth request admitted. Drills name their request by this.
    start: Any  # The position of its first row, if all its drafts in the step in flight pass.
    capacity: Any  # The positions that its blocks have room for.
    num_tokens: Any
    num_drafts: Any
    num_to_propose: Any
    next_prompt_token: Any  # The token after its rows, or SAMPLES if the step finds that.
    flags: Any

    @property
    def num_rows(self) -> Any:
        return self.num_tokens + self.num_drafts

    @property
    def samples(self) -> Any:
        return self.next_prompt_token == SAMPLES

    @property
    def num_logits(self) -> Any:
        """How many of the last rows need logits to sample from."""
        return self.samples * (1 + self.num_drafts)

    @property
    def num_prompt_logits(self) -> Any:
        """How many of the first rows need logits for the prompt's log-probabilities."""
        return (self.flags & SCORES_PROMPT != 0) * (self.num_tokens - self.samples)

    @property
    def replays(self) -> Any:
        return self.flags & REPLAYS != 0

    def first_replayed(self, answer_start: int) -> int:
        """Return the first of one entry's rows that gives a token of the answer."""
        return int(max(answer_start - 1 - self.start, 0))

    @property
    def decoding(self) -> Any:
        return self.flags & DECODING != 0

    @property
    def armed(self) -> Any:
        return self.flags & ARMED != 0

    @property
    def needs_sampler(self) -> Any:
        return self.samples & (self.flags & ARMED == 0)


class SnapshotWrite(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The recurrent state after the first `length` tokens is saved at index `state` of the pool."""

    length: int
    state: int


class SlotStart(msgspec.Struct, frozen=True, array_like=True):
    """A sequence is new in its slot, or was rewound: the ranks drop what they hold for the slot."""

    request_id: str
    initial_state: int = 0  # The index of the recurrent state to start from.
    params: SamplingParams = msgspec.field(default_factory=SamplingParams)
    # These are filled in only where a penalty needs them.
    prompt_tokens: list[int] = []  # Each once.
    answer_tokens: list[int] = []  # Those from before a preemption or a rewind.


class StepPlan(msgspec.Struct, frozen=True, dict=True):
    """What all ranks compute in one step. `PlanBuilder` makes it, and its bytes are int32.

    The entries are in the order of their slots, and so of their groups. A plan without any ends the
    step in flight. It is a heartbeat from an idle rank 0, or says what else to do.
    """

    step: int
    columns: bytes = b""
    slots_per_group: int = 1
    prompt_tokens: bytes = b""  # Those of all entries that are not decoding.
    lookup_drafts: bytes = b""  # If there are none, any drafts are those that the ranks proposed.
    new_blocks: bytes = b""  # For each: its slot, its place in that slot's table, and the block.
    starts: dict[int, SlotStart] = {}  # These two are by slot.
    snapshot_writes: dict[int, list[SnapshotWrite]] = {}
    runs_ahead: bool = False  # Whether the next plan is launched before this one's exchange.
    routed_return: bool = False  # See `ReturnPolicy`.
    gather_expert_load: bool = False
    shutdown: bool = False
    command: Command | None = None

    @cached_property
    def entries(self) -> Entries:
        slot, *others = self._table
        return Entries(slot.astype(np.intp), *others)  # numpy would convert it at each use.

    @cached_property
    def first_rows(self) -> np.ndarray:
        """Where each entry's rows start, with no padding between groups, and where the last end."""
        return offsets(self.entries.num_rows)

    @cached_property
    def first_logits(self) -> np.ndarray:
        """The same, among the rows that have logits."""
        return offsets(self.entries.num_logits)

    @cached_property
    def groups(self) -> np.ndarray:
        return np.asarray(self.entries.slot // self.slots_per_group)

    @cached_property
    def max_drafts(self) -> int:
        num_drafts = self.entries.num_drafts
        return int(num_drafts.max()) if np.count_nonzero(num_drafts) else 0

    @property
    def num_entries(self) -> int:
        return len(self.columns) // (4 * len(Entries._fields))

    def may_have_overflowed(self, failure: Failure) -> bool:
        """Whether a sequence that failed so in this step is to be computed again."""
        return self.routed_return and failure.code is ErrorCode.NOT_FINITE

    def entry(self, index: int) -> Entries:
        return Entries(*self._table[:, index].tolist())

    def entries_of(self, group: int) -> range:
        """Return the indexes of one attention group's entries."""
        slots, first = self.entries.slot.data, group * self.slots_per_group
        return range(bisect_left(slots, first), bisect_left(slots, first + self.slots_per_group))

    def padded(self, firsts: np.ndarray, per_group: int) -> np.ndarray:
        """Return where each entry's items start, if each group's are padded to `per_group`."""
        groups = self.groups
        return np.asarray(groups * per_group + firsts[:-1] - firsts[self._group_firsts][groups])

    @cached_property
    def _group_firsts(self) -> np.ndarray:
        return offsets(np.bincount(self.groups))

    @cached_property
    def _table(self) -> np.ndarray:
        return int32s(self.columns).reshape(len(Entries._fields), -1)


@dataclass(slots=True)
class Extras:
    """What only rank 0 finds for an entry. `RequestOutput` describes the fields."""

    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # Of this step's rows.
    routed_experts: list[bytes] = field(default_factory=list)
    prompt_routed_experts: bytes = b""
    digests: list[int] = field(default_factory=list)
    replayed: list[tuple[int, int]] = field(default_factory=list)  # Of this step's rows.


@dataclass(slots=True)
class StepResults:
    """What the ranks agreed on, by entry. Stop rules have not been applied yet."""

    accepted: np.ndarray
    next_token: np.ndarray
    position: np.ndarray  # That of `next_token`.
    drafts: np.ndarray  # [entries, depth]. They are all INVALID where they were dropped.
    sampled: np.ndarray  # For each row that has logits.
    failures: dict[int, Failure] = field(default_factory=dict)
    extras: dict[int, Extras] = field(default_factory=lambda: defaultdict(Extras))
    routed: np.ndarray | None = None  # [layers, rows, top_k]: experts' places, if they are kept.

    def tokens(self, plan: StepPlan, index: int) -> list[int]:
        """Return the tokens that the step has given an entry."""
        first, end = plan.first_logits[index : index + 2].tolist()
        count = 0 if index in self.failures else min(self.accepted.item(index) + 1, end - first)
        return list(self.sampled[first : first + count].tolist())


def int32s(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.int32)


def offsets(counts: np.ndarray) -> np.ndarray:
    """Return where each of these many items starts if they stand end to end, and then the end."""
    firsts = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, out=firsts[1:])
    return firsts


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return `range(start, start + count)` for each pair, end to end."""
    firsts = offsets(counts)
    return np.asarray((starts - firsts[:-1]).repeat(counts) + np.arange(firsts[-1]))


def table(*columns: Any) -> np.ndarray:
    """Stack arrays of one length as int32. A number stands for an array that is full of it."""
    stacked = np.empty((len(columns), np.broadcast(*columns).size), np.int32)
    for index, column in enumerate(columns):
        stacked[index] = column
    return stacked


def where(mask: np.ndarray) -> list[int]:
    return list(mask.nonzero()[0].tolist())
