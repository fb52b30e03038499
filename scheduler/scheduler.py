"""Continuous batching: every sequence catches up with its own tokens under one token budget."""

from collections import deque
from collections.abc import Callable
from itertools import chain, islice

import msgspec
import structlog

from scheduler.cache.block_pool import BlockPool
from scheduler.cache.block_table import BlockTable, extend
from scheduler.cache.prefix_cache import PrefixCache
from scheduler.config import Counts, Limits
from scheduler.loop_detector import Boundary, Ending, Watchdog
from scheduler.reasoning import first_thought
from scheduler.request import Code, Failure, Output, Request, refusal
from scheduler.rules import apply_stops, armed_drafts, is_armed
from scheduler.sequence import Guesser, Sequence
from scheduler.speculation.cost_model import Shape
from scheduler.speculation.policy import Drafting
from scheduler.step_plan import Entry, Outcome, StepPlan, Write

log = structlog.get_logger()


class Scheduler:
    """Call `schedule`, run the plan, then `update`. Abort only between steps."""

    def __init__(
        self,
        limits: Limits,
        new_guesser: Callable[[], Guesser] | None = None,
        enders: frozenset[int] | None = None,
    ) -> None:
        """`enders`, the tokens that end a line or a sentence, turn the watchdog on."""
        self.limits = limits
        self.pool = BlockPool(limits.num_blocks)
        self.prefixes = PrefixCache(limits, self.pool)
        self._new_guesser = new_guesser
        self._enders = enders
        self._drafting = Drafting(limits) if limits.drafts_must_pay else None
        self._shape: Shape | None = None  # The last plan's, if it only decodes.
        self._queued_tokens = 0  # In the prompts that have never been admitted.
        self._sequences: dict[str, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # Oldest first.
        self._free_slots = list(reversed(range(limits.max_batch_size)))
        self._step = 0
        self._admissions = 0
        self._counts = Counts(loops=dict.fromkeys(Ending, 0))

    @property
    def idle(self) -> bool:
        return not self._sequences

    def counts(self) -> Counts:
        return msgspec.structs.replace(
            self._counts,
            steps=self._step,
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
        most = limits.max_queue_tokens
        if most and self._queued_tokens + len(request.prompt) > most:
            message = f"The queue is full ({most} prompt tokens). Try again shortly."
            return Failure(Code.QUEUE_FULL, message)
        self._queued_tokens += len(request.prompt)
        tokens = list(request.prompt)
        end = len(tokens) + request.max_tokens if request.max_tokens else limits.max_seq_len
        guesser = self._new_guesser() if self._new_guesser else None
        thought = first_thought(request.sampling.thinking)
        sequence = Sequence(request, tokens, end, BlockTable(limits.block_size), guesser, thought)
        if self._enders is not None:
            depth = limits.states.ring if limits.states else None
            sequence.watchdog = Watchdog(self._enders, depth, request.streamed)
        self._sequences[request.id] = sequence
        self._waiting.append(sequence)
        return None

    def abort(self, request: str) -> None:
        if (sequence := self._sequences.pop(request, None)) is None:
            return
        if sequence.slot < 0:
            self._waiting.remove(sequence)
            self._queued_tokens -= 0 if sequence.admission else len(sequence.tokens)
        else:
            self._evict(sequence)

    def prepare(self) -> None:
        """Do now, while a step runs, the hashing that `update` and the next plan will need."""
        if not self.limits.prefix_caching:
            return
        for sequence in chain(self._running, islice(self._waiting, len(self._free_slots) + 1)):
            if (full := (len(sequence.tokens) - 1) // self.limits.block_size) > len(sequence.keys):
                sequence.key(full - 1, self.limits.lookahead)

    def schedule(self) -> StepPlan:
        """Only the last entry can be a prompt that goes on, and it will be in the next plan too."""
        entries: list[Entry] = []
        budget, prefill = self.limits.token_budget, self.limits.prefill_budget
        preemptions, drafting = self._counts.preemptions, self._drafting
        propose = drafting.choose(self._running) if drafting else self.limits.propose
        running = self._running
        while budget > 0:
            index = len(entries)
            # Admitting right after a preemption would only cause the next one.
            if index == len(running) and not (
                prefill > 0 and self._counts.preemptions == preemptions and self._admit()
            ):
                break
            if entry := self._plan_one_row(running[index], propose):
                entries.append(entry)
                budget -= 1
                continue
            # Leave a row for each sequence that is running behind this one.
            allowance = budget - (len(running) - index - 1)
            if entry := self._plan(index, allowance, prefill, propose):
                entries.append(entry)
                budget -= entry.rows
                prefill -= 0 if entry.decoding else len(entry.tokens)
            else:
                self._counts.preemptions += 1
                self._requeue(running[-1])
        self._step += bool(entries)
        self._shape = None
        if drafting and entries and prefill == self.limits.prefill_budget:
            drafts = self.limits.token_budget - budget - len(entries)
            self._shape = Shape(len(entries), drafts, drafting.passes(propose))
        return StepPlan(self._step, entries)

    def timed(self, seconds: float) -> None:
        """How long the last plan took to run."""
        if self._drafting:
            self._drafting.costs.timed(self._shape, seconds)

    def update(self, plan: StepPlan, outcomes: list[Outcome]) -> list[Output]:
        outputs, counts = [], self._counts
        for entry, outcome in zip(plan.entries, outcomes, strict=True):
            sequence = self._sequences[entry.request]
            if outcome.failure:
                counts.mismatches += outcome.failure.code is Code.VERDICT_MISMATCH
                self.prefixes.forget(sequence)
                self.abort(entry.request)
                outputs.append(Output(entry.request, failure=outcome.failure))
            elif entry.following is None:
                if entry.armed:
                    counts.device_verdicts += 1
                else:
                    counts.host_verdicts += 1
                if entry.drafts:
                    counts.draft_runs += 1
                    counts.draft_tokens += len(entry.drafts)
                    counts.accepted_tokens += len(outcome.tokens) - 1
                outputs.append(self._advance(sequence, outcome))
            else:
                self.prefixes.remember(sequence)
        self.prefixes.end_step()
        return outputs

    def _admit(self) -> bool:
        """Start the first in line if there is a slot, and blocks for all its known tokens."""
        if not (self._waiting and self._free_slots and self.prefixes.start(self._waiting[0])):
            return False
        sequence = self._waiting[0]
        sequence.slot = self._free_slots.pop()
        sequence.fresh = True
        if not sequence.admission:
            self._admissions += 1
            sequence.admission = self._admissions
            sequence.cached_tokens = sequence.table.length
            self._queued_tokens -= len(sequence.tokens)
            self._counts.prefix_queries += len(sequence.tokens) * self.prefixes.serves(sequence)
            self._counts.prefix_hits += sequence.cached_tokens
        self._running.append(self._waiting.popleft())
        return True

    def _plan_one_row(self, sequence: Sequence, propose: int) -> Entry | None:
        """What `_plan` gives in the commonest case, with far fewer calls. None in any other."""
        table, limits = sequence.table, self.limits
        start, size = table.length, table.block_size
        if (
            not sequence.steady
            or (sequence.drafts and sequence.bought)
            or start + (propose and propose + limits.reach) >= len(table.blocks) * size
        ):
            return None
        request, table.length = sequence.request, start + 1
        if not sequence.armed:
            sequence.armed = is_armed(request.sampling, sequence.generated, sequence.thought.stage)
        return Entry(
            request.id, sequence.admission, sequence.slot, False, True, start,
            [sequence.tokens[start]], [], None, table.blocks,
            [Write(table.blocks[start // size], start % size, 1)], sequence.armed, propose,
        )  # fmt: skip

    def _plan(self, index: int, allowance: int, prefill: int, propose: int) -> Entry | None:
        """That running sequence's rows for this step, or None if there is no block for them."""
        limits, sequence = self.limits, self._running[index]
        table, watchdog = sequence.table, sequence.watchdog
        start = table.length
        end = start + (1 if sequence.decoding else min(sequence.pending, allowance, prefill))
        following = sequence.tokens[end] if end < len(sequence.tokens) else None
        sampling, stage = sequence.request.sampling, sequence.thought.stage
        barred = bool(watchdog and watchdog.bars_from(len(sequence.tokens)))
        armed = is_armed(sampling, sequence.generated, stage, barred)
        drafts = []
        if following is not None:
            propose = 0
        elif sequence.drafts:
            most = min(allowance - (end - start), sequence.room - 1, sequence.bought)
            drafts = sequence.drafts[:most]
            drafts = armed_drafts(drafts, sampling, stage) if armed else drafts
            drafts = watchdog.allowed_drafts(drafts) if watchdog else drafts
        # As if every draft were accepted.
        if not self._reserve(table, end + len(drafts) + (propose and propose + limits.reach)):
            drafts, propose = [], min(propose, 1)
            if not self._reserve(table, end):
                return None
        saves = self.prefixes.saves(sequence, start, end + len(drafts), index)
        if watchdog and limits.states:
            saves += watchdog.saves(start, end, limits.states.first_in_ring(sequence.slot))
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
            blocks=table.blocks,
            writes=extend(table, tokens + drafts, limits.vocab_size, limits.token_budget),
            armed=armed,
            propose=propose,
            prompt_rows=len(tokens) - (following is None) if sequence.scores_prompt else 0,
            source=sequence.source,
            saves=saves,
        )

    def _reserve(self, table: BlockTable, length: int) -> bool:
        missing = min(length, self.limits.max_seq_len) - table.capacity
        if missing <= 0:
            return True
        blocks = self.pool.take(-(-missing // table.block_size))
        table.blocks = table.blocks + (blocks or [])  # A new list, since plans hold the old one.
        return blocks is not None

    def _advance(self, sequence: Sequence, outcome: Outcome) -> Output:
        if sequence.drafts and self._drafting:
            self._drafting.learn(sequence, outcome.tokens)
        request, tokens, table = sequence.request, sequence.tokens, sequence.table
        kept, finish = apply_stops(outcome.tokens, request.stop_tokens, sequence.end - len(tokens))
        loop = None
        if sequence.watchdog or request.sampling.thinking:
            for count, token in enumerate(kept, 1):
                began = sequence.append(token)
                if began is not None and (count < len(kept) or not finish):
                    kept, finish, loop = kept[:count], None, began
                    break
        else:
            tokens += kept
            sequence.steady = self.limits.states is None
        table.length = len(tokens) - 1
        if not sequence.steady or table.length // table.block_size > sequence.remembered:
            self.prefixes.remember(sequence)
        sequence.drafts, rewound_to = outcome.drafts, None
        if loop is not None:
            rewound_to = self._roll_back(sequence, loop)
            finish = None if rewound_to else "length"
        if finish:
            self.abort(request.id)
        elif sequence.guesser:
            sequence.drafts = sequence.guesser(tokens)
        if rewound_to:
            return Output(request.id, kept, sequence.cached_tokens, rewound_to=rewound_to)
        return Output(request.id, kept, sequence.cached_tokens, finish)

    def _roll_back(self, sequence: Sequence, loop: int) -> int | None:
        """How many tokens of the answer stand, or None if the watchdog declines."""
        assert sequence.watchdog
        found = sequence.watchdog.roll_back(sequence.tokens, loop)
        ending = found if isinstance(found, Ending) else Ending.REWOUND
        self._counts.loops[ending] += 1
        log.warning("content loop", request=sequence.request.id, outcome=ending.value, at=loop)
        if isinstance(found, Ending):
            return None
        self._rewind(sequence, found)
        return sequence.generated

    def _rewind(self, sequence: Sequence, boundary: Boundary) -> None:
        """The next plan starts at the boundary's row, and so all ranks go back together."""
        table, states = sequence.table, self.limits.states
        sequence.cut(boundary.position + 1)
        sequence.drafts = []
        sequence.guesser = self._new_guesser() if self._new_guesser else None
        index = boundary.position // table.block_size
        if self.pool.is_shared(table.blocks[index]) or (states and not boundary.saved):
            self._requeue(sequence)  # To compute again what it cannot overwrite, or has lost.
            return
        self.pool.forget([table.blocks[index]])
        self.pool.release(table.blocks[index + 1 :])
        table.blocks = table.blocks[: index + 1]
        table.length, sequence.remembered = boundary.position, index
        sequence.fresh = True
        sequence.source = states.first_in_ring(sequence.slot) + boundary.cell if states else 0

    def _requeue(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self._waiting.appendleft(sequence)
        if sequence.watchdog:
            sequence.watchdog.lose_ring()

    def _evict(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self.pool.release(sequence.table.blocks)
        sequence.slot, sequence.steady = -1, False
