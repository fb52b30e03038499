"""Continuous batching: decides which requests run in each step, and with how many tokens.

There are no prefill and decode phases. Each step processes a limited number of tokens. Running
sequences get their share oldest first: one token and its drafts when decoding, or the next part of
the prompt. When the KV cache is full, the least important sequence is preempted and later
recomputed: of those with the highest `priority` value, the one that arrived last.
"""

from collections.abc import Callable
from itertools import chain, count

import msgspec
import structlog

from scheduler.cache.block_pool import BlockPool
from scheduler.cache.block_table import BlockTable
from scheduler.cache.prefix_cache import PrefixCache
from scheduler.config import SchedulerConfig, SchedulerStats
from scheduler.loop_detector import Boundary, LoopDetector, LoopOutcome
from scheduler.prefill_budget import PrefillBudget
from scheduler.reasoning import initial_reasoning_state
from scheduler.request import ErrorCode, Failure, Request, RequestOutput, validate_request
from scheduler.rules import apply_stops
from scheduler.sequence import NO_SLOT, Proposer, Sequence
from scheduler.sequence_planner import SequencePlanner
from scheduler.speculation.cost_model import StepShape
from scheduler.speculation.policy import DraftPolicy
from scheduler.step_plan import ScheduledSequence, SequenceResult, StepPlan
from scheduler.waiting_queue import WaitingQueue, precedence

log = structlog.get_logger()


class Scheduler:
    """Call `schedule`, run the plan, then call `update`. Abort requests only between steps."""

    def __init__(
        self,
        config: SchedulerConfig,
        new_proposer: Callable[[], Proposer] | None = None,
        sentence_end_tokens: frozenset[int] | None = None,
    ) -> None:
        """Giving `sentence_end_tokens`, which end a line or a sentence, turns loop detection on."""
        self.config = config
        self.block_pool = BlockPool(config.num_blocks)
        self.prefix_cache = PrefixCache(config, self.block_pool)
        self._planner = SequencePlanner(config, self.block_pool, self.prefix_cache)
        self._new_proposer = new_proposer
        self._sentence_end_tokens = sentence_end_tokens
        self._draft_policy = DraftPolicy(config) if config.adaptive_drafts else None
        self._last_shape: StepShape | None = None  # None if the last plan had prompt rows.
        self._queued_tokens = 0  # In the prompts that have never been admitted.
        self._sequences: dict[str, Sequence] = {}
        self._waiting = WaitingQueue()
        self._arrivals = count()
        self._running: list[Sequence] = []  # Oldest first.
        self._free_slots = list(reversed(range(config.max_batch_size)))
        self._step = 0
        self._admissions = 0
        self._stats = SchedulerStats(loops=dict.fromkeys(LoopOutcome, 0))

    @property
    def idle(self) -> bool:
        return not self._sequences

    def stats(self) -> SchedulerStats:
        return msgspec.structs.replace(
            self._stats,
            steps=self._step,
            running=len(self._running),
            waiting=len(self._waiting),
            kv_usage=1 - self.block_pool.num_free / self.block_pool.size,
        )

    def sequence(self, request_id: str) -> Sequence:
        return self._sequences[request_id]

    def add_request(self, request: Request) -> Failure | None:
        """Queue a request, whose id must be unique, or return why it is refused."""
        config = self.config
        if failure := validate_request(request, config.vocab_size, config.max_seq_len):
            return failure
        if len(self._waiting) >= config.max_queue_size + len(self._free_slots):
            message = f"The queue is full ({config.max_queue_size} requests). Try again shortly."
            return Failure(ErrorCode.QUEUE_FULL, message)
        max_tokens = config.max_queue_tokens
        if max_tokens and self._queued_tokens + len(request.prompt) > max_tokens:
            message = f"The queue is full ({max_tokens} prompt tokens). Try again shortly."
            return Failure(ErrorCode.QUEUE_FULL, message)
        self._queued_tokens += len(request.prompt)
        self._sequences[request.id] = sequence = self._new_sequence(request)
        self._waiting.add(sequence)
        return None

    def abort_request(self, request_id: str) -> None:
        """Drop a request and free what it holds. An id that is not known is ignored."""
        if (sequence := self._sequences.pop(request_id, None)) is None:
            return
        if sequence.slot != NO_SLOT:
            self._free_slot(sequence)
            return
        self._waiting.remove(sequence)
        if not sequence.admission:
            self._queued_tokens -= len(sequence.tokens)

    def schedule(self) -> StepPlan:
        """Plan the next step.

        Only the last entry can be a prompt that goes on, and it will be in the next plan too.
        The runner relies on that to carry recurrent state between a prompt's chunks.
        """
        config, running, policy = self.config, self._running, self._draft_policy
        num_to_propose = policy.choose(running) if policy else config.max_proposed
        lookahead_slots = config.lookahead_slots(num_to_propose)
        rows_left = config.token_budget
        prefill = PrefillBudget(config.prefill_budget, config.attention_budget)
        entries: list[ScheduledSequence] = []
        preempted = False
        while rows_left > 0:
            index = len(entries)
            # Admitting right after a preemption would only cause the next one.
            if index == len(running) and (preempted or not prefill.rows or not self._admit()):
                break
            sequence = running[index]
            if entry := self._planner.plan_plain_decode(sequence, num_to_propose, lookahead_slots):
                entries.append(entry)
                rows_left -= 1
                continue
            max_rows = rows_left - (len(running) - index - 1)  # Each newer sequence needs a row.
            max_prompt_rows = prefill.max_rows(sequence.block_table.length)
            entry = self._planner.plan(sequence, max_rows, max_prompt_rows, num_to_propose, index)
            if entry is None:
                preempted = True
                self._stats.preemptions += 1
                victim = max(running, key=precedence)
                if (place := running.index(victim)) < index:
                    rows_left += entries.pop(place).num_rows
                self._requeue(victim)
                continue
            entries.append(entry)
            rows_left -= entry.num_rows
            if not entry.decoding:
                goes_on = entry.next_prompt_token is not None
                prefill = prefill.after(entry.start, len(entry.tokens), goes_on)

        self._last_shape = None
        if entries:
            self._step += 1
            if policy and prefill.rows == config.prefill_budget:
                num_drafts = config.token_budget - rows_left - len(entries)
                passes = policy.passes(num_to_propose)
                self._last_shape = StepShape(len(entries), num_drafts, passes)
        return StepPlan(self._step, entries)

    def precompute_hashes(self) -> None:
        """Hash the blocks that `update` and the next plan will need, while the step still runs."""
        config = self.config
        if not config.prefix_caching:
            return
        for sequence in chain(self._running, self._waiting.sequences[: len(self._free_slots) + 1]):
            full_blocks = (len(sequence.tokens) - 1) // config.block_size
            if full_blocks > len(sequence.block_hashes):
                sequence.block_hash(full_blocks - 1, config.hash_lookahead)

    def record_step_time(self, seconds: float) -> None:
        """Tell the draft policy how long the last plan took to run."""
        if self._draft_policy:
            self._draft_policy.cost_model.record(self._last_shape, seconds)

    def update(self, plan: StepPlan, results: list[SequenceResult]) -> list[RequestOutput]:
        """Apply a step's results. Returns an output for each request that got tokens or failed."""
        outputs, stats = [], self._stats
        for entry, result in zip(plan.entries, results, strict=True):
            sequence = self._sequences[entry.request_id]
            if result.failure:
                outputs.append(self._fail(sequence, result.failure))
                continue
            if result.prompt_logprobs:
                # This replaces and does not append, because a preempted prompt is computed again.
                sequence.prompt_logprobs[entry.start :] = result.prompt_logprobs
            if entry.next_prompt_token is None:
                if entry.armed:
                    stats.device_verdicts += 1
                else:
                    stats.host_verdicts += 1
                if entry.drafts:
                    stats.draft_runs += 1
                    stats.draft_tokens += len(entry.drafts)
                    stats.accepted_tokens += len(result.tokens) - 1
                outputs.append(self._advance(sequence, result))
            else:
                self.prefix_cache.cache(sequence)
        self.prefix_cache.end_step()
        return outputs

    def _fail(self, sequence: Sequence, failure: Failure) -> RequestOutput:
        stats = self._stats
        if failure.code is ErrorCode.VERDICT_MISMATCH:
            stats.mismatches += 1
            for rank in failure.faulty_ranks or ("none",):
                key = str(rank), failure.part
                stats.faults[key] = stats.faults.get(key, 0) + 1
        elif failure.code is ErrorCode.NOT_FINITE:
            stats.not_finite += 1
        # A request that left no token to sample says nothing against its blocks.
        if failure.code not in (ErrorCode.INVALID_GRAMMAR, ErrorCode.INVALID_PROMPT):
            self.prefix_cache.invalidate(sequence)
        self.abort_request(sequence.request.id)
        return RequestOutput(sequence.request.id, failure=failure)

    def _new_sequence(self, request: Request) -> Sequence:
        config, detector = self.config, None
        if self._sentence_end_tokens is not None:
            ring_depth = config.state_layout.ring_depth if config.state_layout else None
            detector = LoopDetector(self._sentence_end_tokens, ring_depth, request.streamed)
        max_tokens = request.max_tokens or config.max_seq_len - len(request.prompt)
        return Sequence(
            request=request,
            precedence=(request.priority, next(self._arrivals)),
            tokens=list(request.prompt),
            max_length=len(request.prompt) + max_tokens,
            block_table=BlockTable(config.block_size),
            proposer=self._new_proposer() if self._new_proposer else None,
            reasoning_state=initial_reasoning_state(request.sampling.reasoning),
            loop_detector=detector,
        )

    def _admit(self) -> bool:
        """Start the first waiting sequence, if a slot is free and all its known tokens fit."""
        if not (self._waiting and self._free_slots):
            return False
        sequence = self._waiting.sequences[0]
        if not self.prefix_cache.allocate(sequence):
            return False
        sequence.slot = self._free_slots.pop()
        sequence.starts_slot = True
        if not sequence.admission:
            self._admissions += 1
            sequence.admission = self._admissions
            sequence.cached_tokens = sequence.block_table.length
            self._queued_tokens -= len(sequence.tokens)
            if self.prefix_cache.applies_to(sequence):
                self._stats.prefix_queries += len(sequence.tokens)
                self._stats.prefix_hits += sequence.cached_tokens
        self._waiting.remove(sequence)
        self._running.append(sequence)
        return True

    def _advance(self, sequence: Sequence, result: SequenceResult) -> RequestOutput:
        """Append the step's tokens to the sequence, up to a stop or the end of a loop."""
        if sequence.drafts and self._draft_policy:
            self._draft_policy.learn(sequence, result.tokens)
        request, tokens, table = sequence.request, sequence.tokens, sequence.block_table
        tokens_left = sequence.max_length - len(tokens)
        new_tokens, finish_reason = apply_stops(result.tokens, request.stop_tokens, tokens_left)
        loop_start = None
        if sequence.loop_detector or request.sampling.reasoning:
            for kept, token in enumerate(new_tokens, 1):
                began = sequence.append(token)
                # An answer that ends with this very token is left alone.
                if began is not None and (kept < len(new_tokens) or not finish_reason):
                    new_tokens, loop_start = new_tokens[:kept], began
                    break
        else:
            tokens += new_tokens
            sequence.plain_decode = self.config.state_layout is None
        table.length = len(tokens) - 1
        filled_a_block = table.length // table.block_size > sequence.num_cached_blocks
        if filled_a_block or not sequence.plain_decode:
            self.prefix_cache.cache(sequence)
        sequence.drafts = result.drafts

        rewound_to = None
        if loop_start is not None:
            rewound_to = self._leave_loop(sequence, loop_start)
            finish_reason = None if rewound_to else "length"
        if finish_reason:
            self.abort_request(request.id)
        elif sequence.proposer:
            sequence.drafts = sequence.proposer(tokens)
        prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, []
        return RequestOutput(
            request.id,
            new_tokens,
            sequence.cached_tokens,
            finish_reason,
            logprobs=result.logprobs,
            prompt_logprobs=prompt_logprobs,
            rewound_to=rewound_to,
        )

    def _leave_loop(self, sequence: Sequence, loop_start: int) -> int | None:
        """Rewind to before the loop, and return the answer's new length. None if it must end."""
        assert sequence.loop_detector
        found = sequence.loop_detector.roll_back(sequence.tokens, loop_start)
        outcome = found if isinstance(found, LoopOutcome) else LoopOutcome.REWOUND
        self._stats.loops[outcome] += 1
        log.warning(
            "content loop", request=sequence.request.id, outcome=outcome.value, at=loop_start
        )
        if isinstance(found, LoopOutcome):
            return None
        self._rewind(sequence, found)
        return sequence.num_generated

    def _rewind(self, sequence: Sequence, boundary: Boundary) -> None:
        """Make the next plan start at the boundary's row, so that all ranks go back together."""
        table, layout = sequence.block_table, self.config.state_layout
        sequence.truncate(boundary.position + 1)
        sequence.drafts = []
        sequence.proposer = self._new_proposer() if self._new_proposer else None
        index = boundary.position // table.block_size
        # A shared block may not be overwritten, and a state that was not saved is lost. Either
        # way the sequence is recomputed, as after a preemption.
        if self.block_pool.is_shared(table.blocks[index]) or (layout and not boundary.saved):
            self._requeue(sequence)
            return
        self.block_pool.invalidate([table.blocks[index]])
        self.block_pool.free(table.blocks[index + 1 :])
        del table.blocks[index + 1 :]
        table.length, sequence.num_cached_blocks = boundary.position, index
        sequence.starts_slot = True
        if layout:
            sequence.initial_state = layout.first_in_ring(sequence.slot) + boundary.ring_index

    def _requeue(self, sequence: Sequence) -> None:
        self._free_slot(sequence)
        self._waiting.add(sequence)
        if sequence.loop_detector:
            sequence.loop_detector.forget_saved_states()

    def _free_slot(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self.block_pool.free(sequence.block_table.blocks)
        sequence.slot, sequence.plain_decode = NO_SLOT, False
