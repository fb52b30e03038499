"""Continuous batching: decides which requests run in each step, and with how many tokens.

There are no prefill and decode phases. Each step processes a limited number of tokens in each
attention group. This module keeps what the groups share: the queue, the requests, and the choice of
drafts and of prompt chunks. `GroupScheduler` plans one group's rows, and `route` picks the group.
"""

from collections.abc import Callable
from itertools import chain, count

import msgspec
import structlog

from lockstep.scheduler.cache.block_table import BlockTable
from lockstep.scheduler.commands import Command
from lockstep.scheduler.config import SchedulerConfig, SchedulerStats
from lockstep.scheduler.fair_queue import FairQueue
from lockstep.scheduler.group_scheduler import GroupScheduler
from lockstep.scheduler.loop_detector import Boundary, LoopDetector, LoopOutcome
from lockstep.scheduler.prefill_pacer import PrefillPacer
from lockstep.scheduler.reasoning import initial_reasoning_state
from lockstep.scheduler.request import ErrorCode, Failure, Request, RequestOutput
from lockstep.scheduler.router import Lack, route
from lockstep.scheduler.rules import apply_stops
from lockstep.scheduler.sequence import NO_SLOT, Proposer, Sequence
from lockstep.scheduler.speculation.cost_model import StepShape
from lockstep.scheduler.speculation.policy import DraftPolicy
from lockstep.scheduler.step_plan import SequenceResult, StepPlan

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
        self.on_remove: Callable[[Sequence], None] = lambda sequence: None  # However it ends.
        self._queue = FairQueue(config)
        self.groups = [
            GroupScheduler(index, config, self._queue, self._preempt)
            for index in range(config.num_groups)
        ]
        self._new_proposer = new_proposer
        self._sentence_end_tokens = sentence_end_tokens
        self._draft_policy = DraftPolicy(config) if config.adaptive_drafts else None
        self._last_shape: StepShape | None = None  # None if the last plan had prompt rows.
        self._pacer = None
        if config.min_paced_rows:
            self._pacer = PrefillPacer(config.min_paced_rows, config.prefill_budget)
        self._last_prompt_rows: int | None = None  # None if the last plan was empty.
        self._sequences: dict[str, Sequence] = {}
        self._arrivals = count()
        self._resting: set[Sequence] = set()
        self._step = 0
        self._admissions = 0
        self._stats = SchedulerStats(loops=dict.fromkeys(LoopOutcome, 0))

    @property
    def idle(self) -> bool:
        return not self._sequences

    @property
    def num_sequences(self) -> int:
        return len(self._sequences)

    @property
    def has_work(self) -> bool:
        """Whether any sequence runs, or is free to."""
        return bool(self._num_running or self._queue.has_ready)

    @property
    def _num_running(self) -> int:
        return len(self._sequences) - self._queue.num_waiting

    @property
    def _num_free_slots(self) -> int:
        return self.config.total_slots - self._num_running

    def stats(self) -> SchedulerStats:
        groups = [group.stats() for group in self.groups]
        return msgspec.structs.replace(
            self._stats,
            steps=self._step,
            running=self._num_running,
            waiting=self._queue.num_waiting,
            preempted_tokens=self._queue.preempted_tokens,
            kv_usage=sum(group.kv_usage for group in groups) / len(groups),
            groups=groups,
        )

    def count_on_from(self, stats: SchedulerStats) -> None:
        """Take over the totals of the ranks before these, so that no fault drops out of them."""
        self._stats = msgspec.structs.replace(stats, loops=self._stats.loops | stats.loops)
        self._step = stats.steps

    def sequence(self, request_id: str) -> Sequence:
        return self._sequences[request_id]

    def add_request(self, request: Request) -> Sequence:
        """Queue a valid request, whose id must be unique."""
        self._sequences[request.id] = sequence = self._new_sequence(request)
        if request.resumed:
            sequence.replay(request.resumed)
        self._queue.add(sequence)
        return sequence

    def abort_request(self, request_id: str) -> None:
        """Drop a request and free what it holds. An id that is not known is ignored."""
        if (sequence := self._sequences.pop(request_id, None)) is None:
            return
        self._queue.remove(sequence)
        if sequence.slot != NO_SLOT:
            self.groups[sequence.group].free_slot(sequence)
        self.on_remove(sequence)

    def abort_all(self) -> None:
        for request_id in list(self._sequences):
            self.abort_request(request_id)

    def reset_prefix_cache(self) -> None:
        for group in self.groups:
            group.prefix_cache.reset()

    def command_plan(self, command: Command) -> StepPlan:
        """Return a plan that only runs a command. It takes a step's number, for any warm-up."""
        self._step += 1
        return StepPlan(self._step, command=command)

    def hold(self, sequence: Sequence) -> None:
        """Keep a sequence in the queue until `release`. One that runs is preempted."""
        if sequence.slot != NO_SLOT:
            self._preempt(sequence)
        self._queue.hold(sequence)

    def release(self, sequence: Sequence) -> None:
        self._queue.release(sequence)

    def rest(self, sequences: list[Sequence]) -> None:
        """Leave decoding sequences out of the next plan. They keep their slots and blocks."""
        self._resting = set(sequences)

    def schedule(self) -> StepPlan:
        """Plan the next step."""
        self._queue.begin_step(self._step)
        config, policy, groups = self.config, self._draft_policy, self.groups
        resting, self._resting = self._resting, set()
        running = [each for group in groups for each in group.running if each not in resting]
        num_to_propose = policy.choose(running) if policy else config.max_proposed
        max_prompt_rows = self._max_prompt_rows(running)
        for group in groups:
            group.begin_step(resting, max_prompt_rows, num_to_propose)
        displaced: list[Sequence] = []
        while self._start_next(displaced):
            pass
        for sequence in displaced:
            self._queue.release(sequence)
        for group in groups:
            group.end_step()

        entries = [entry for group in groups for entry in group.entries.values()]
        prompt_rows = max(group.prompt_rows for group in groups)
        self._last_shape, self._last_prompt_rows = None, prompt_rows if entries else None
        if entries:
            self._step += 1
            if policy and not prompt_rows:
                num_drafts = sum(group.num_rows for group in groups) - len(entries)
                passes = policy.passes(num_to_propose)
                self._last_shape = StepShape(len(entries), num_drafts, passes)
        return StepPlan(self._step, entries)

    def precompute_hashes(self) -> None:
        """Hash the blocks that `update` and the next plan will need, while the step still runs."""
        config = self.config
        if not config.prefix_caching:
            return
        next_in = self._queue.next_in(self._num_free_slots + 1)
        for sequence in chain(*(group.running for group in self.groups), next_in):
            full_blocks = (len(sequence.tokens) - 1) // config.block_size
            if full_blocks > len(sequence.block_hashes):
                sequence.block_hash(full_blocks - 1, config.hash_lookahead)

    def record_step_time(self, seconds: float) -> None:
        """Tell the draft policy and the prefill pacer how long the last plan took to run."""
        if self._pacer and self._last_prompt_rows is not None:
            self._pacer.record(self._last_prompt_rows, seconds)
        if self._draft_policy:
            self._draft_policy.cost_model.record(self._last_shape, seconds)

    def update(self, plan: StepPlan, results: list[SequenceResult]) -> list[RequestOutput]:
        """Apply a step's results. Returns an output for each request that got tokens or failed."""
        outputs = []
        for entry, result in zip(plan.entries, results, strict=True):
            sequence = self._sequences[entry.request_id]
            if result.failure:
                outputs.append(self._fail(sequence, result.failure))
                continue
            if result.prompt_logprobs:
                # This replaces and does not append, because a preempted prompt is computed again.
                sequence.prompt_logprobs[entry.start :] = result.prompt_logprobs
            if entry.next_prompt_token is None:
                self._stats.count_verdict(entry, result)
                outputs.append(self._advance(sequence, result))
            else:
                self.groups[sequence.group].prefix_cache.cache(sequence)
        for group in self.groups:
            group.prefix_cache.end_step()
        return outputs

    def _max_prompt_rows(self, running: list[Sequence]) -> int:
        """Prompts get their whole budget, unless a sequence that decodes would wait for them."""
        if self._pacer and any(sequence.decoding for sequence in running):
            return self._pacer.max_rows()
        return self.config.prefill_budget

    def _fail(self, sequence: Sequence, failure: Failure) -> RequestOutput:
        self._stats.count_failure(failure)
        # A request that left no token to sample says nothing against its blocks.
        if failure.code not in (ErrorCode.INVALID_GRAMMAR, ErrorCode.INVALID_PROMPT):
            self.groups[sequence.group].prefix_cache.invalidate(sequence)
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
            priority=request.priority,
            arrival=next(self._arrivals),
            tokens=request.prompt,
            max_length=len(request.prompt) + max_tokens,
            block_table=BlockTable(config.block_size),
            proposer=self._new_proposer() if self._new_proposer else None,
            reasoning_state=initial_reasoning_state(request.sampling.reasoning),
            loop_detector=detector,
        )

    def _start_next(self, displaced: list[Sequence]) -> bool:
        """Start one waiting sequence, for which others may be displaced. Returns whether it did."""
        for sequence in self._queue.candidates():
            found = route(sequence, self.groups)
            while found in (Lack.SLOT, Lack.BLOCKS) and (victim := self._victim_for(sequence)):
                self.groups[victim.group].withdraw(victim)
                self._queue.hold(victim)  # Its part of this step has been planned, and is void.
                displaced.append(victim)
                found = route(sequence, self.groups)
            if isinstance(found, GroupScheduler):
                self._admit(sequence, found)
                return True
            # Smaller ones could keep the blocks from a flow for ever.
            if found is Lack.BLOCKS and not self._queue.is_served(sequence):
                break
        return False

    def _victim_for(self, sequence: Sequence) -> Sequence | None:
        if not (debtor := self._queue.debtor(sequence)):
            return None
        victims = (
            each
            for group in self.groups
            if not group.has_run_out and group.has_rows_for(sequence)
            for each in group.running
            if self._queue.is_charged_to(each, debtor)
        )
        return max(victims, key=self._queue.unimportance, default=None)

    def _admit(self, sequence: Sequence, group: GroupScheduler) -> None:
        """Start a waiting sequence in the group that has given it blocks."""
        prompts = group.order_with(sequence)
        self._queue.start(sequence)
        if not sequence.admission:
            self._admissions += 1
            sequence.admission = self._admissions
            sequence.cached_tokens = sequence.block_table.length
            sequence.tokens = list(sequence.tokens)
            if group.prefix_cache.applies_to(sequence):
                self._stats.prefix_queries += len(sequence.tokens)
                self._stats.prefix_hits += sequence.cached_tokens
        group.admit(sequence, prompts)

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
            self.groups[sequence.group].prefix_cache.cache(sequence)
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
            routed_experts=result.routed_experts,
            prompt_routed_experts=result.prompt_routed_experts,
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
        index, pool = boundary.position // table.block_size, self.groups[sequence.group].block_pool
        # A shared block may not be overwritten, and a state that was not saved is lost. Either
        # way the sequence is recomputed, as after a preemption.
        if pool.is_shared(table.blocks[index]) or (layout and not boundary.saved):
            self._requeue(sequence)
            return
        pool.invalidate([table.blocks[index]])
        pool.free(table.blocks[index + 1 :])
        del table.blocks[index + 1 :]
        table.length, sequence.num_cached_blocks = boundary.position, index
        sequence.starts_slot = True
        if layout:
            sequence.initial_state = layout.first_in_ring(sequence.slot) + boundary.ring_index

    def _preempt(self, sequence: Sequence) -> None:
        self._stats.preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self.groups[sequence.group].free_slot(sequence)
        self._queue.requeue(sequence)
        if sequence.loop_detector:
            sequence.loop_detector.forget_saved_states()
