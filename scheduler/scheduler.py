"""Continuous batching: every sequence catches up with its own tokens under one token budget."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice

import msgspec

from scheduler.blocks import BlockPool
from scheduler.plan import Entry, Outcome, StepPlan
from scheduler.prefill import BlockTable, extend
from scheduler.request import Code, Failure, Output, Request, refusal
from scheduler.rules import PAYING_ACCEPTANCE, apply_stops, armed_drafts, is_armed, next_acceptance
from scheduler.sequence import Guesser, Sequence
from scheduler.thinking import first_thought


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_seq_len: int
    max_batch_size: int
    max_queue_size: int
    token_budget: int
    block_size: int
    num_blocks: int  # At least one full-length sequence's, so the oldest can always finish.
    prefix_caching: bool = True
    propose: int = 0  # Drafts that the model's own drafter makes for a sequence in a step.
    drafts_must_pay: bool = False

    @property
    def lookahead(self) -> int:
        """A model's drafter caches, at each position, something of the token after it."""
        return min(self.propose, 1)


class Counts(msgspec.Struct):
    """The first three are levels; the rest are totals since start-up."""

    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    preemptions: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    draft_runs: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    device_verdicts: int = 0
    host_verdicts: int = 0
    mismatches: int = 0


class Scheduler:
    """Call `schedule`, run the plan, then `update`. Abort only between steps."""

    def __init__(self, limits: Limits, new_guesser: Callable[[], Guesser] | None = None) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.num_blocks)
        self._new_guesser = new_guesser
        self._sequences: dict[str, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # Oldest first.
        self._free_slots = list(reversed(range(limits.max_batch_size)))
        self._step = 0
        self._admissions = 0
        self._counts = Counts()

    @property
    def idle(self) -> bool:
        return not self._sequences

    def counts(self) -> Counts:
        return msgspec.structs.replace(
            self._counts,
            running=len(self._running),
            waiting=len(self._waiting),
            kv_usage=1 - self.pool.available / self.pool.size,
        )

    def sequence(self, request: str) -> Sequence:
        return self._sequences[request]

    def add(self, request: Request) -> Failure | None:
        limits = self.limits
        if failure := refusal(request, limits.vocab_size, limits.max_seq_len):
            return failure
        if len(self._waiting) >= limits.max_queue_size + len(self._free_slots):
            message = f"The queue is full ({limits.max_queue_size} requests). Try again shortly."
            return Failure(Code.QUEUE_FULL, message)
        tokens = list(request.prompt)
        end = len(tokens) + request.max_tokens if request.max_tokens else limits.max_seq_len
        guesser = self._new_guesser() if self._new_guesser else None
        thought = first_thought(request.sampling.thinking)
        sequence = Sequence(request, tokens, end, BlockTable(limits.block_size), guesser, thought)
        self._sequences[request.id] = sequence
        self._waiting.append(sequence)
        return None

    def abort(self, request: str) -> None:
        if (sequence := self._sequences.pop(request, None)) is None:
            return
        if sequence.slot < 0:
            self._waiting.remove(sequence)
        else:
            self._evict(sequence)

    def prepare(self) -> None:
        """Do now, while a step runs, the hashing that `update` and the next plan will need."""
        if not self.limits.prefix_caching:
            return
        for sequence in chain(self._running, islice(self._waiting, len(self._free_slots) + 1)):
            if full := (len(sequence.tokens) - 1) // self.limits.block_size:
                sequence.key(full - 1, self.limits.lookahead)

    def schedule(self) -> StepPlan:
        entries: list[Entry] = []
        budget = self.limits.token_budget
        preemptions = self._counts.preemptions
        while budget > 0:
            index = len(entries)
            # Admitting right after a preemption would only cause the next one.
            if index == len(self._running) and not (
                self._counts.preemptions == preemptions and self._admit()
            ):
                break
            # Leave a row for each sequence that is running behind this one.
            allowance = max(budget - (len(self._running) - index - 1), 1)
            if entry := self._plan(self._running[index], allowance):
                entries.append(entry)
                budget -= entry.rows
            else:
                self._preempt(self._running[-1])
        self._step += bool(entries)
        return StepPlan(self._step, entries)

    def update(self, plan: StepPlan, outcomes: list[Outcome]) -> list[Output]:
        outputs = []
        for entry, outcome in zip(plan.entries, outcomes, strict=True):
            sequence = self._sequences[entry.request]
            if outcome.failure:
                self._counts.mismatches += outcome.failure.code is Code.VERDICT_MISMATCH
                self.pool.forget(sequence.table.blocks)
                self.abort(entry.request)
                outputs.append(Output(entry.request, failure=outcome.failure))
            elif entry.scored:
                self._count(entry, outcome)
                outputs.append(self._advance(sequence, outcome))
            else:
                self._remember(sequence)
        return outputs

    def _admit(self) -> bool:
        """Start the first in line if there is a slot, and blocks for all its known tokens."""
        if not (self._waiting and self._free_slots):
            return False
        sequence = self._waiting[0]
        size = self.limits.block_size
        hits: list[int] = []
        cacheable = self.limits.prefix_caching and not sequence.scores_prompt
        # The last token is always computed: its row gives the next one.
        while cacheable and (len(hits) + 1) * size < len(sequence.tokens):
            block = self.pool.find(sequence.key(len(hits), self.limits.lookahead))
            if block is None:
                break
            hits.append(block)
        blocks = self.pool.take(-(-len(sequence.tokens) // size) - len(hits), hits)
        if blocks is None:
            return False
        sequence.table = BlockTable(size, blocks, len(hits) * size)
        sequence.remembered = len(hits)
        sequence.slot = self._free_slots.pop()
        sequence.fresh = True
        if not sequence.admission:
            self._admissions += 1
            sequence.admission = self._admissions
            sequence.cached_tokens = sequence.table.length
            self._counts.prefix_queries += len(sequence.tokens) * cacheable
            self._counts.prefix_hits += sequence.cached_tokens
        self._running.append(self._waiting.popleft())
        return True

    def _plan(self, sequence: Sequence, allowance: int) -> Entry | None:
        """The sequence's rows for this step, or None if there is no block for them."""
        limits, table = self.limits, sequence.table
        start = table.length
        end = start + min(sequence.pending, allowance)
        following = sequence.tokens[end] if end < len(sequence.tokens) else None
        sampling, stage = sequence.request.sampling, sequence.thought.stage
        armed = is_armed(sampling, sequence.generated, stage)
        drafts, propose = [], 0
        if following is None:
            propose = limits.propose
            if not limits.drafts_must_pay or sequence.acceptance >= PAYING_ACCEPTANCE:
                drafts = sequence.drafts[: min(allowance - (end - start), sequence.room - 1)]
                drafts = armed_drafts(drafts, sampling, stage) if armed else drafts
        # As if every draft were accepted; each proposed draft but the last takes a position too.
        if not self._reserve(table, end + len(drafts) + max(propose - 1, 0)):
            drafts, propose = [], min(propose, 1)
            if not self._reserve(table, end):
                return None
        decoding, tokens = sequence.decoding, sequence.tokens[start:end]
        fresh, sequence.fresh = sequence.fresh, False
        return Entry(
            request=sequence.request.id,
            admission=sequence.admission,
            slot=sequence.slot,
            fresh=fresh,
            decoding=decoding,
            start=start,
            tokens=tokens,
            drafts=drafts,
            following=following,
            blocks=table.blocks.copy(),
            writes=extend(table, tokens + drafts, limits.vocab_size, limits.token_budget),
            armed=armed,
            propose=propose,
            prompt_rows=len(tokens) - (following is None) if sequence.scores_prompt else 0,
        )

    def _reserve(self, table: BlockTable, length: int) -> bool:
        missing = min(length, self.limits.max_seq_len) - table.capacity
        if missing <= 0:
            return True
        blocks = self.pool.take(-(-missing // table.block_size))
        table.blocks += blocks or ()
        return blocks is not None

    def _advance(self, sequence: Sequence, outcome: Outcome) -> Output:
        if sequence.drafts:
            right = sequence.drafts[0] == outcome.tokens[0]
            sequence.acceptance = next_acceptance(sequence.acceptance, right)
        kept, finish = apply_stops(outcome.tokens, sequence.request.stop_tokens, sequence.room)
        sequence.append(kept)
        sequence.table.length = len(sequence.tokens) - 1
        self._remember(sequence)
        if finish:
            self.abort(sequence.request.id)
        else:
            guess = sequence.guesser
            sequence.drafts = guess(sequence.tokens) if guess else outcome.drafts
        return Output(sequence.request.id, kept, sequence.cached_tokens, finish)

    def _count(self, entry: Entry, outcome: Outcome) -> None:
        counts = self._counts
        counts.device_verdicts += entry.armed
        counts.host_verdicts += not entry.armed
        counts.draft_runs += bool(entry.drafts)
        counts.draft_tokens += len(entry.drafts)
        counts.accepted_tokens += len(outcome.tokens) - 1

    def _remember(self, sequence: Sequence) -> None:
        """Offer the prefix cache the blocks that are full, now that the ranks agree on them."""
        table = sequence.table
        while self.limits.prefix_caching and sequence.remembered < table.length // table.block_size:
            key = sequence.key(sequence.remembered, self.limits.lookahead)
            self.pool.remember(table.blocks[sequence.remembered], key)
            sequence.remembered += 1

    def _preempt(self, sequence: Sequence) -> None:
        self._counts.preemptions += 1
        self._evict(sequence)
        self._waiting.appendleft(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self.pool.release(sequence.table.blocks)
        sequence.slot = -1
