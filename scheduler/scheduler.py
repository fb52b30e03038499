"""Continuous batching: every sequence catches up with its own tokens under one token budget."""

from collections import deque
from collections.abc import Callable
from itertools import chain, islice

import msgspec
import structlog

from scheduler.cache.block_pool import BlockPool
from scheduler.cache.block_table import BlockTable, extend
from scheduler.cache.prefix_cache import PrefixCache
from scheduler.config import SchedulerConfig, SchedulerStats
from scheduler.loop_detector import Boundary, LoopDetector, LoopOutcome
from scheduler.reasoning import initial_reasoning_state
from scheduler.request import ErrorCode, Failure, Request, RequestOutput, validate_request
from scheduler.rules import apply_stops, armed_drafts, is_armed
from scheduler.sequence import Proposer, Sequence
from scheduler.speculation.cost_model import StepShape
from scheduler.speculation.policy import DraftPolicy
from scheduler.step_plan import BlockWrite, ScheduledSequence, SequenceResult, StepPlan

log = structlog.get_logger()


class Scheduler:
    """Call `schedule`, run the plan, then `update`. Abort only between steps."""

    def __init__(
        self,
        config: SchedulerConfig,
        new_guesser: Callable[[], Proposer] | None = None,
        sentence_end_tokens: frozenset[int] | None = None,
    ) -> None:
        """`sentence_end_tokens`, the tokens that end a line or a sentence, turn the watchdog on."""
        self.config = config
        self.block_pool = BlockPool(config.num_blocks)
        self.prefix_cache = PrefixCache(config, self.block_pool)
        self._new_guesser = new_guesser
        self._sentence_end_tokens = sentence_end_tokens
        self._drafting = DraftPolicy(config) if config.adaptive_drafts else None
        self._shape: StepShape | None = None  # The last plan's, if it only decodes.
        self._queued_tokens = 0  # In the prompts that have never been admitted.
        self._sequences: dict[str, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # Oldest first.
        self._free_slots = list(reversed(range(config.max_batch_size)))
        self._step = 0
        self._admissions = 0
        self._counts = SchedulerStats(loops=dict.fromkeys(LoopOutcome, 0))

    @property
    def idle(self) -> bool:
        return not self._sequences

    def stats(self) -> SchedulerStats:
        return msgspec.structs.replace(
            self._counts,
            steps=self._step,
            running=len(self._running),
            waiting=len(self._waiting),
            kv_usage=1 - self.block_pool.num_free / self.block_pool.size,
        )

    def sequence(self, request: str) -> Sequence:
        return self._sequences[request]

    def add_request(self, request: Request) -> Failure | None:
        config = self.config
        if failure := validate_request(request, config.vocab_size, config.max_seq_len):
            return failure
        if len(self._waiting) >= config.max_queue_size + len(self._free_slots):
            message = f"The queue is full ({config.max_queue_size} requests). Try again shortly."
            return Failure(ErrorCode.QUEUE_FULL, message)
        most = config.max_queue_tokens
        if most and self._queued_tokens + len(request.prompt) > most:
            message = f"The queue is full ({most} prompt tokens). Try again shortly."
            return Failure(ErrorCode.QUEUE_FULL, message)
        self._queued_tokens += len(request.prompt)
        tokens = list(request.prompt)
        end = len(tokens) + request.max_tokens if request.max_tokens else config.max_seq_len
        guesser = self._new_guesser() if self._new_guesser else None
        thought = initial_reasoning_state(request.sampling.reasoning)
        sequence = Sequence(request, tokens, end, BlockTable(config.block_size), guesser, thought)
        if self._sentence_end_tokens is not None:
            depth = config.state_layout.ring_depth if config.state_layout else None
            sequence.loop_detector = LoopDetector(
                self._sentence_end_tokens, depth, request.streamed
            )
        self._sequences[request.id] = sequence
        self._waiting.append(sequence)
        return None

    def abort_request(self, request: str) -> None:
        if (sequence := self._sequences.pop(request, None)) is None:
            return
        if sequence.slot < 0:
            self._waiting.remove(sequence)
            self._queued_tokens -= 0 if sequence.admission else len(sequence.tokens)
        else:
            self._evict(sequence)

    def precompute_hashes(self) -> None:
        """Do now, while a step runs, the hashing that `update` and the next plan will need."""
        if not self.config.prefix_caching:
            return
        for sequence in chain(self._running, islice(self._waiting, len(self._free_slots) + 1)):
            if (full := (len(sequence.tokens) - 1) // self.config.block_size) > len(
                sequence.block_hashes
            ):
                sequence.block_hash(full - 1, self.config.hash_lookahead)

    def schedule(self) -> StepPlan:
        """Only the last entry can be a prompt that goes on, and it will be in the next plan too."""
        entries: list[ScheduledSequence] = []
        budget, prefill = self.config.token_budget, self.config.prefill_budget
        preemptions, drafting = self._counts.preemptions, self._drafting
        propose = drafting.choose(self._running) if drafting else self.config.max_proposed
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
                budget -= entry.num_rows
                prefill -= 0 if entry.decoding else len(entry.tokens)
            else:
                self._counts.preemptions += 1
                self._requeue(running[-1])
        self._step += bool(entries)
        self._shape = None
        if drafting and entries and prefill == self.config.prefill_budget:
            drafts = self.config.token_budget - budget - len(entries)
            self._shape = StepShape(len(entries), drafts, drafting.passes(propose))
        return StepPlan(self._step, entries)

    def record_step_time(self, seconds: float) -> None:
        """How long the last plan took to run."""
        if self._drafting:
            self._drafting.costs.timed(self._shape, seconds)

    def update(self, plan: StepPlan, outcomes: list[SequenceResult]) -> list[RequestOutput]:
        outputs, counts = [], self._counts
        for entry, outcome in zip(plan.entries, outcomes, strict=True):
            sequence = self._sequences[entry.request_id]
            if outcome.failure:
                counts.mismatches += outcome.failure.code is ErrorCode.VERDICT_MISMATCH
                self.prefix_cache.invalidate(sequence)
                self.abort_request(entry.request_id)
                outputs.append(RequestOutput(entry.request_id, failure=outcome.failure))
            elif entry.next_prompt_token is None:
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
                self.prefix_cache.cache(sequence)
        self.prefix_cache.end_step()
        return outputs

    def _admit(self) -> bool:
        """Start the first in line if there is a slot, and blocks for all its known tokens."""
        if not (
            self._waiting and self._free_slots and self.prefix_cache.allocate(self._waiting[0])
        ):
            return False
        sequence = self._waiting[0]
        sequence.slot = self._free_slots.pop()
        sequence.starts_slot = True
        if not sequence.admission:
            self._admissions += 1
            sequence.admission = self._admissions
            sequence.cached_tokens = sequence.block_table.length
            self._queued_tokens -= len(sequence.tokens)
            self._counts.prefix_queries += len(sequence.tokens) * self.prefix_cache.applies_to(
                sequence
            )
            self._counts.prefix_hits += sequence.cached_tokens
        self._running.append(self._waiting.popleft())
        return True

    def _plan_one_row(self, sequence: Sequence, propose: int) -> ScheduledSequence | None:
        """What `_plan` gives in the commonest case, with far fewer calls. None in any other."""
        table, config = sequence.block_table, self.config
        start, size = table.length, table.block_size
        if (
            not sequence.plain_decode
            or (sequence.drafts and sequence.drafts_to_verify)
            or start + (propose and propose + config.extra_lookahead_slots)
            >= len(table.blocks) * size
        ):
            return None
        request, table.length = sequence.request, start + 1
        if not sequence.armed:
            sequence.armed = is_armed(
                request.sampling, sequence.num_generated, sequence.reasoning_state.stage
            )
        return ScheduledSequence(
            request.id,
            sequence.admission,
            sequence.slot,
            False,
            True,
            start,
            [sequence.tokens[start]],
            [],
            None,
            [],
            [BlockWrite(table.blocks[start // size], start % size, 1)],
            sequence.armed,
            propose,
        )

    def _plan(
        self, index: int, allowance: int, prefill: int, propose: int
    ) -> ScheduledSequence | None:
        """That running sequence's rows for this step, or None if there is no block for them."""
        config, sequence = self.config, self._running[index]
        table, watchdog = sequence.block_table, sequence.loop_detector
        start = table.length
        blocks_on_ranks = 0 if sequence.starts_slot else len(table.blocks)
        end = start + (1 if sequence.decoding else min(sequence.num_uncomputed, allowance, prefill))
        following = sequence.tokens[end] if end < len(sequence.tokens) else None
        sampling, stage = sequence.request.sampling, sequence.reasoning_state.stage
        barred = bool(watchdog and watchdog.bans_from(len(sequence.tokens)))
        armed = is_armed(sampling, sequence.num_generated, stage, barred)
        drafts = []
        if following is not None:
            propose = 0
        elif sequence.drafts:
            most = min(
                allowance - (end - start), sequence.tokens_left - 1, sequence.drafts_to_verify
            )
            drafts = sequence.drafts[:most]
            drafts = armed_drafts(drafts, sampling, stage) if armed else drafts
            drafts = watchdog.allowed_drafts(drafts) if watchdog else drafts
        # As if every draft were accepted.
        if not self._reserve(
            table, end + len(drafts) + (propose and propose + config.extra_lookahead_slots)
        ):
            drafts, propose = [], min(propose, 1)
            if not self._reserve(table, end):
                return None
        saves = self.prefix_cache.snapshot_writes(sequence, start, end + len(drafts), index)
        if watchdog and config.state_layout:
            saves += watchdog.snapshot_writes(
                start, end, config.state_layout.first_in_ring(sequence.slot)
            )
        decoding, tokens = sequence.decoding, sequence.tokens[start:end]
        fresh, sequence.starts_slot = sequence.starts_slot, False
        return ScheduledSequence(
            request_id=sequence.request.id,
            admission=sequence.admission,
            slot=sequence.slot,
            starts_slot=fresh,
            decoding=decoding,
            start=start,
            tokens=tokens,
            drafts=drafts,
            next_prompt_token=following,
            new_blocks=table.blocks[blocks_on_ranks:],
            writes=extend(table, tokens + drafts, config.vocab_size, config.token_budget),
            armed=armed,
            num_to_propose=propose,
            num_prompt_logits=len(tokens) - (following is None)
            if sequence.needs_prompt_logprobs
            else 0,
            initial_state=sequence.initial_state,
            snapshot_writes=saves,
        )

    def _reserve(self, table: BlockTable, length: int) -> bool:
        missing = min(length, self.config.max_seq_len) - table.capacity
        if missing <= 0:
            return True
        blocks = self.block_pool.allocate(-(-missing // table.block_size))
        table.blocks += blocks or []
        return blocks is not None

    def _advance(self, sequence: Sequence, outcome: SequenceResult) -> RequestOutput:
        if sequence.drafts and self._drafting:
            self._drafting.learn(sequence, outcome.tokens)
        request, tokens, table = sequence.request, sequence.tokens, sequence.block_table
        kept, finish = apply_stops(
            outcome.tokens, request.stop_tokens, sequence.max_length - len(tokens)
        )
        loop = None
        if sequence.loop_detector or request.sampling.reasoning:
            for count, token in enumerate(kept, 1):
                began = sequence.append(token)
                if began is not None and (count < len(kept) or not finish):
                    kept, finish, loop = kept[:count], None, began
                    break
        else:
            tokens += kept
            sequence.plain_decode = self.config.state_layout is None
        table.length = len(tokens) - 1
        if (
            not sequence.plain_decode
            or table.length // table.block_size > sequence.num_cached_blocks
        ):
            self.prefix_cache.cache(sequence)
        sequence.drafts, rewound_to = outcome.drafts, None
        if loop is not None:
            rewound_to = self._roll_back(sequence, loop)
            finish = None if rewound_to else "length"
        if finish:
            self.abort_request(request.id)
        elif sequence.proposer:
            sequence.drafts = sequence.proposer(tokens)
        if rewound_to:
            return RequestOutput(request.id, kept, sequence.cached_tokens, rewound_to=rewound_to)
        return RequestOutput(request.id, kept, sequence.cached_tokens, finish)

    def _roll_back(self, sequence: Sequence, loop: int) -> int | None:
        """How many tokens of the answer stand, or None if the watchdog declines."""
        assert sequence.loop_detector
        found = sequence.loop_detector.roll_back(sequence.tokens, loop)
        ending = found if isinstance(found, LoopOutcome) else LoopOutcome.REWOUND
        self._counts.loops[ending] += 1
        log.warning("content loop", request=sequence.request.id, outcome=ending.value, at=loop)
        if isinstance(found, LoopOutcome):
            return None
        self._rewind(sequence, found)
        return sequence.num_generated

    def _rewind(self, sequence: Sequence, boundary: Boundary) -> None:
        """The next plan starts at the boundary's row, and so all ranks go back together."""
        table, states = sequence.block_table, self.config.state_layout
        sequence.truncate(boundary.position + 1)
        sequence.drafts = []
        sequence.proposer = self._new_guesser() if self._new_guesser else None
        index = boundary.position // table.block_size
        if self.block_pool.is_shared(table.blocks[index]) or (states and not boundary.saved):
            self._requeue(sequence)  # To compute again what it cannot overwrite, or has lost.
            return
        self.block_pool.invalidate([table.blocks[index]])
        self.block_pool.free(table.blocks[index + 1 :])
        del table.blocks[index + 1 :]
        table.length, sequence.num_cached_blocks = boundary.position, index
        sequence.starts_slot = True
        sequence.initial_state = (
            states.first_in_ring(sequence.slot) + boundary.ring_index if states else 0
        )

    def _requeue(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self._waiting.appendleft(sequence)
        if sequence.loop_detector:
            sequence.loop_detector.lose_ring()

    def _evict(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self.block_pool.free(sequence.block_table.blocks)
        sequence.slot, sequence.plain_decode = -1, False
