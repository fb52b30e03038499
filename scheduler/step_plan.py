"""The plan that goes out to the ranks for each step, and the results that come back."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import attrgetter

import msgspec

from lockstep.scheduler.commands import Command
from lockstep.scheduler.request import Failure, SamplingParams, TokenLogprobs


class BlockWrite(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The keys and values of `count` consecutive rows go to `block`, starting at `offset`."""

    block: int
    offset: int
    count: int


class SnapshotWrite(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The recurrent state after the first `length` tokens is saved at index `state` of the pool."""

    length: int
    state: int


class SlotSampling(msgspec.Struct, frozen=True, array_like=True):
    """What the ranks need to sample for a sequence. It is sent once, with `starts_slot`."""

    params: SamplingParams = msgspec.field(default_factory=SamplingParams)
    # These are filled in only where a penalty needs them.
    prompt_tokens: list[int] = []  # Each once.
    answer_tokens: list[int] = []  # Those from before a preemption or a rewind.


class ScheduledSequence(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One sequence's entry in a plan. Its rows are `tokens` and then `drafts`."""

    request_id: str
    # It was the Nth request admitted, counting from 1. Drills name their request by this.
    admission: int
    slot: int
    # The sequence is new in its slot, or was rewound: the ranks drop what they hold for the slot.
    starts_slot: bool
    decoding: bool
    # The position of its first row.
    start: int
    tokens: list[int]
    drafts: list[int]
    # The token after the rows while the prompt goes on. None when the step samples that token.
    next_prompt_token: int | None
    # The ranks append these to the slot's block table. With `starts_slot` they are the whole table.
    new_blocks: list[int]
    writes: list[BlockWrite]
    armed: bool
    num_to_propose: int
    # How many of the first rows need logits for the prompt's log-probabilities.
    num_prompt_logits: int = 0
    # With `starts_slot`, the index of the recurrent state to start from.
    initial_state: int = 0
    snapshot_writes: list[SnapshotWrite] = []
    sampling: SlotSampling | None = None
    # The attention group that holds it. Its slot, blocks and states are that group's.
    group: int = 0

    @property
    def num_rows(self) -> int:
        return len(self.tokens) + len(self.drafts)

    @property
    def is_sampled(self) -> bool:
        """Whether it needs the sampler in this step, and not just the argmax."""
        return not self.armed and self.next_prompt_token is None

    @property
    def num_logits(self) -> int:
        """How many of the last rows need logits to sample from."""
        return 1 + len(self.drafts) if self.next_prompt_token is None else 0


class StepPlan(msgspec.Struct, frozen=True):
    """What all ranks compute in one step.

    The entries are in the order of their groups. A plan without any is a heartbeat from an idle
    rank 0, or says what else to do.
    """

    step: int
    entries: list[ScheduledSequence] = []
    shutdown: bool = False
    gather_expert_load: bool = False
    command: Command | None = None

    def entries_of(self, group: int) -> range:
        """Return the indexes of one attention group's entries."""
        key = attrgetter("group")
        entries = self.entries
        return range(bisect_left(entries, group, key=key), bisect_right(entries, group, key=key))

    def first_rows(self, rows_per_group: int) -> list[int]:
        """List where each entry's rows start, if each group's are padded to that many."""
        firsts, end = [], 0
        for entry in self.entries:
            firsts.append(first := max(end, entry.group * rows_per_group))
            end = first + entry.num_rows
        return firsts

    def with_logits_offsets(self) -> Iterator[tuple[ScheduledSequence, int]]:
        """Yield each entry with the index of its first row in the step's logits."""
        offset = 0
        for entry in self.entries:
            yield entry, offset
            offset += entry.num_logits


class SequenceResult(msgspec.Struct, frozen=True, gc=False):
    """What the ranks agreed on for one entry. Stop rules have not been applied yet."""

    tokens: list[int] = []
    drafts: list[int] = []
    failure: Failure | None = None
    # Only rank 0 fills these in: for the tokens, and for the prompt's tokens after the step's rows.
    logprobs: list[TokenLogprobs] = []
    prompt_logprobs: list[TokenLogprobs] = []
    # Only rank 0 fills these in, if experts are returned. `RequestOutput` describes them.
    routed_experts: list[bytes] = []
    prompt_routed_experts: bytes = b""
