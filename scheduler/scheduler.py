"""Continuous batching: decides which requests run in each step, and with how many tokens.

There are no prefill and decode phases. In each step and attention group, the sequences that decode
get their rows first, and prompts share what is left.

A step may be planned while the one before it is in flight. An entry whose sequence has meanwhile
ended, failed, been preempted or been rewound is void, and its results are thrown away. Its blocks
can be given out at once, since a rank's device runs its steps in order.
"""

from collections.abc import Callable
from itertools import count

import msgspec

from lockstep.scheduler.commands import Command
from lockstep.scheduler.config import SchedulerConfig, SchedulerStats
from lockstep.scheduler.entry_planner import EntryPlanner
from lockstep.scheduler.fair_queue import FairQueue
from lockstep.scheduler.group_scheduler import GroupScheduler
from lockstep.scheduler.loop_detector import LoopDetector, LoopOutcome
from lockstep.scheduler.prefill_pacer import PrefillPacer
from lockstep.scheduler.reasoning import initial_reasoning_state
from lockstep.scheduler.request import ErrorCode, Failure, Request, RequestOutput
from lockstep.scheduler.return_policy import ReturnPolicy
from lockstep.scheduler.router import Lack, route
from lockstep.scheduler.sequence import NO_SLOT, Proposer, Sequence
from lockstep.scheduler.slots import Slots, Step
from lockstep.scheduler.speculation.cost_model import StepShape
from lockstep.scheduler.step_plan import StepPlan, StepResults
from lockstep.scheduler.updater import Update, Updater


class Scheduler:
    """Call `schedule`, run the plan, and call `update`. One more `schedule` may come in between."""

    def __init__(
        self,
        config: SchedulerConfig,
        new_proposer: Callable[[], Proposer] | None = None,
        sentence_end_tokens: frozenset[int] | None = None,
    ) -> None:
        """Giving `sentence_end_tokens`, which end a line or a sentence, turns loop detection on."""
        self.config = config
        self.slots = Slots(config)
        self.queue = FairQueue(config)
        self.groups = [GroupScheduler(n, config, self.queue) for n in range(config.num_groups)]
        self._planner = EntryPlanner(
            config, self.slots, [each.prefix_cache for each in self.groups]
        )
        self._updater = Updater(config, self.slots, self.groups, self._planner.policy)
        self._returns = ReturnPolicy(config.min_routed_rows)
        self._new_proposer = new_proposer
        self._sentence_end_tokens = sentence_end_tokens
        self._pacer = None
        if config.min_paced_rows:
            self._pacer = PrefillPacer(config.min_paced_rows, config.prefill_budget)
        self._sequences: dict[str, Sequence] = {}
        # Blocks that the step in flight computes. A prompt that has one waits a step, for a hit.
        self._pending_hashes: set[bytes] = set()
        self._arrivals = count()
        self._step = 0
        self._admissions = 0
        self._stats = SchedulerStats(loops=dict.fromkeys(LoopOutcome, 0))

    @property
    def idle(self) -> bool:
        return not self._sequences

    @property
    def has_work(self) -> bool:
        """Whether any sequence runs, or is free to."""
        return bool(self._num_running or self.queue.has_ready)

    @property
    def _num_running(self) -> int:
        return len(self._sequences) - self.queue.num_waiting

    def stats(self) -> SchedulerStats:
        groups = [group.stats() for group in self.groups]
        return msgspec.structs.replace(
            self._stats,
            steps=self._step,
            running=self._num_running,
            waiting=self.queue.num_waiting,
            preempted_tokens=self.queue.preempted_tokens,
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
        self.queue.add(sequence)
        return sequence

    def abort_request(self, request_id: str) -> Sequence | None:
        """Drop a request, free what it holds, and return it. An id that is not known is ignored."""
        if sequence := self._sequences.pop(request_id, None):
            self.queue.remove(sequence)
            self._returns.forget(sequence)
            if sequence.slot != NO_SLOT:
                self._free_slot(sequence)
        return sequence

    def abort_all(self) -> list[Sequence]:
        return [*filter(None, map(self.abort_request, list(self._sequences)))]

    def reset_prefix_cache(self) -> None:
        for group in self.groups:
            group.prefix_cache.reset()

    def command_plan(self, command: Command) -> StepPlan:
        """Return a plan that only runs a command. It takes a step's number, for any warm-up."""
        self._step += 1
        return StepPlan(self._step, command=command)

    def preempt(self, sequence: Sequence) -> None:
        self._stats.preemptions += 1
        self._requeue(sequence)

    def hold(self, sequence: Sequence) -> None:
        """Keep a sequence in the queue until that releases it. One that runs is preempted."""
        if sequence.slot != NO_SLOT:
            self.preempt(sequence)
        self.queue.hold(sequence)

    def schedule(self, gather_expert_load: bool = False) -> Step:
        """Plan the next step."""
        config, slots, planner, builder = self.config, self.slots, self._planner, self.slots.builder
        self.queue.begin_step(self._step)
        has_drafter = bool(config.max_proposed or self._new_proposer)
        resting = self.queue.take_turns(slots.decoding) if self.queue.costly else ()
        planner.plan_decoding(resting, self.queue.costly, has_drafter, self._make_room)
        decoding_rows = builder.next.num_rows * builder.is_due
        by_group = decoding_rows.reshape(len(self.groups), -1).sum(1).tolist()
        paced_rows = self._pacer.max_rows() if self._pacer else config.prefill_budget
        is_paced = any(by_group)
        for group, rows in zip(self.groups, by_group, strict=True):
            group.begin_step(rows, paced_rows, is_paced=is_paced)
        displaced: list[Sequence] = []
        while self._start_next(displaced):
            pass
        for sequence in displaced:
            self.queue.release(sequence)
        prompt_rows, snapshots, self._pending_hashes = 0, {}, set()
        most_rows = 0
        for group in self.groups:
            chunks = group.end_step()
            most_rows = max(most_rows, by_group[group.index] + sum(chunks.values()))
            for sequence, rows in chunks.items():
                planner.plan_chunk(sequence, rows)
                if config.runs_ahead:
                    self._pending_hashes.update(group.prefix_cache.first_pending(sequence, rows))
            prompt_rows = max(prompt_rows, sum(chunks.values()))
            if taken := group.prefix_cache.take_snapshots():
                snapshots[group.index] = taken

        lookups = dict(builder.lookup_drafts)
        self._step += bool(builder.is_due.any())
        flags = {"runs_ahead": config.runs_ahead, "gather_expert_load": gather_expert_load}
        flags["routed_return"] = self._returns.is_routed(most_rows)
        slots.launch(plan := builder.build(self._step, **flags))
        shape, due = None, plan.entries.slot
        if planner.policy and not prompt_rows:
            passes = planner.policy.passes(planner.num_to_propose)
            shape = StepShape(len(due), sum(by_group) - len(due), passes)
        held = slots.sequences[due], slots.tenure[due]
        return Step(plan, *held, lookups, snapshots, prompt_rows, shape)

    def drafts_of(self, step: Step, index: int) -> list[int]:
        """Return the drafts that an entry verifies. The step before must have been updated."""
        entry, sequence = step.plan.entry(index), step.sequences[index]
        return step.lookups.get(entry.slot, sequence.drafts)[: entry.num_drafts]

    def record_step_time(self, step: Step, seconds: float) -> None:
        """Tell the draft policy and the prefill pacer how long a step took."""
        if self._pacer:
            self._pacer.record(step.prompt_rows, seconds)
        if self._planner.policy:
            self._planner.policy.cost_model.record(step.shape, seconds)

    def update(self, step: Step, results: StepResults) -> Update:
        """Apply a step's results. There is an output for each request that got tokens or failed."""
        update = self._updater.apply(step, results, self._stats)
        for index, failure in results.failures.items():
            if not step.plan.may_have_overflowed(failure):
                self._fail(step, index, failure, update)
            elif self.slots.is_live(step)[index]:
                self._returns.overflowed(step.sequences[index])
                self._stats.overflows += 1
                self._requeue(step.sequences[index])
        for sequence, position, saved_state in update.rewinds:
            self._rewind(sequence, position, saved_state)
        for sequence in update.ended:
            self.abort_request(sequence.request.id)
        return update

    def _fail(self, step: Step, index: int, failure: Failure, update: Update) -> None:
        self._stats.count_failure(failure)
        sequence: Sequence = step.sequences[index]
        cache = self.groups[step.plan.groups[index]].prefix_cache
        # A request that left no token to sample says nothing against its blocks.
        if failure.code not in (ErrorCode.INVALID_GRAMMAR, ErrorCode.INVALID_PROMPT):
            if self.slots.is_live(step)[index]:
                cache.invalidate(sequence)
            else:  # It has given up the blocks that the step read, and they may be cached.
                cache.reset()
        if self._sequences.get(sequence.request.id) is sequence:
            update.ended.append(sequence)
            update.outputs.others.append(RequestOutput(sequence.request.id, failure=failure))

    def _make_room(self, index: int) -> None:
        (group := self.groups[index]).has_run_out = True
        self.preempt(max(group.running, key=self.queue.unimportance))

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
            block_size=config.block_size,
            proposer=self._new_proposer() if self._new_proposer else None,
            reasoning_state=initial_reasoning_state(request.sampling.reasoning),
            loop_detector=detector,
        )

    def _start_next(self, displaced: list[Sequence]) -> bool:
        """Start one waiting sequence, for which others may be displaced. Returns whether it did."""
        for sequence in self.queue.candidates():
            pending, cache = self._pending_hashes, self.groups[0].prefix_cache
            if pending and not pending.isdisjoint(cache.hashes(sequence)):
                continue
            found = route(sequence, self.groups)
            while found in (Lack.SLOT, Lack.BLOCKS) and (victim := self._victim_for(sequence)):
                self.preempt(victim)
                self.queue.hold(victim)  # Its part of this step has been planned, and is void.
                displaced.append(victim)
                found = route(sequence, self.groups)
            if isinstance(found, GroupScheduler):
                self._admit(sequence, found)
                return True
            # Smaller ones could keep the blocks from a flow for ever.
            if found is Lack.BLOCKS and not self.queue.is_served(sequence):
                break
        return False

    def _victim_for(self, sequence: Sequence) -> Sequence | None:
        if not (debtor := self.queue.debtor(sequence)):
            return None
        victims = (
            each
            for group in self.groups
            if not group.has_run_out and group.has_rows_for(sequence)
            for each in group.running
            if self.queue.is_charged_to(each, debtor)
        )
        return max(victims, key=self.queue.unimportance, default=None)

    def _admit(self, sequence: Sequence, group: GroupScheduler) -> None:
        """Start a waiting sequence in the group that has given it blocks."""
        prompts = group.order_with(sequence)
        self.queue.start(sequence)
        if not sequence.admission:
            self._admissions += 1
            sequence.admission = self._admissions
            sequence.cached_tokens = sequence.planned
            sequence.tokens = list(sequence.tokens)
            if group.prefix_cache.applies_to(sequence):
                self._stats.prefix_queries += len(sequence.tokens)
                self._stats.prefix_hits += sequence.cached_tokens
        group.admit(sequence, prompts)
        self.slots.take(sequence)

    def _rewind(self, sequence: Sequence, position: int, ring_index: int | None) -> None:
        """Make the sequence go on from that row, so that all ranks go back together."""
        config, group, blocks = self.config, self.groups[sequence.group], sequence.blocks
        sequence.proposer = self._new_proposer() if self._new_proposer else None
        index, layout = position // config.block_size, config.state_layout
        # A shared block may not be overwritten, and a state that was not saved is lost. Either
        # way the sequence is recomputed, as after a preemption.
        if group.block_pool.is_shared(blocks[index]) or (layout and ring_index is None):
            self._requeue(sequence)
            return
        group.block_pool.invalidate([blocks[index]])
        group.block_pool.free(blocks[index + 1 :])
        del blocks[index + 1 :]
        sequence.planned, sequence.num_cached_blocks = position, index
        self.slots.void(sequence.slot)
        group.restart(sequence)
        if layout and ring_index is not None:
            first_in_ring = layout.first_in_ring(sequence.slot % config.max_batch_size)
            sequence.initial_state = first_in_ring + ring_index

    def _free_slot(self, sequence: Sequence) -> None:
        self.slots.free(sequence.slot)
        self.groups[sequence.group].free_slot(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self._free_slot(sequence)
        self.queue.requeue(sequence)
        if sequence.loop_detector:
            sequence.loop_detector.forget_saved_states()
