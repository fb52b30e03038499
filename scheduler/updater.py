"""Gives a step's tokens to their sequences, up to a stop or the end of a loop."""

from collections import deque
from typing import NamedTuple

import numpy as np
import structlog

from lockstep.scheduler.config import SchedulerConfig, SchedulerStats
from lockstep.scheduler.group_scheduler import GroupScheduler
from lockstep.scheduler.loop_detector import LoopOutcome
from lockstep.scheduler.request import Outputs, RequestOutput
from lockstep.scheduler.rules import apply_stops
from lockstep.scheduler.sequence import Sequence
from lockstep.scheduler.slots import Slots, Step
from lockstep.scheduler.speculation.policy import DraftPolicy
from lockstep.scheduler.step_plan import INVALID, Extras, StepResults, where

log = structlog.get_logger()


class Rewind(NamedTuple):
    sequence: Sequence
    position: int  # Of its last token that stays.
    ring_index: int | None  # Where the recurrent state before that token is, if it was saved.


class Update(NamedTuple):
    outputs: Outputs
    ended: list[Sequence]
    rewinds: list[Rewind]


class Updater:
    def __init__(
        self,
        config: SchedulerConfig,
        slots: Slots,
        groups: list[GroupScheduler],
        policy: DraftPolicy | None,
    ) -> None:
        self._config, self._slots, self._policy = config, slots, policy
        self._caches = [group.prefix_cache for group in groups]

    def apply(self, step: Step, results: StepResults, stats: SchedulerStats) -> Update:
        """Apply the results of all entries that are live and have not failed."""
        entries, slots = step.plan.entries, self._slots
        is_good = slots.land(step, results.accepted)
        if results.failures:
            is_good[list(results.failures)] = False
        has_verdict = is_good & entries.samples
        num_armed = int(np.count_nonzero(has_verdict & entries.armed))
        stats.device_verdicts += num_armed
        stats.host_verdicts += int(np.count_nonzero(has_verdict)) - num_armed

        is_plain = is_good & slots.is_plain[entries.slot] & entries.decoding
        is_plain &= results.position < slots.end[entries.slot]
        if results.extras or step.lookups:
            is_plain[[*results.extras, *entries.slot.searchsorted(list(step.lookups))]] = False
        update = Update(self._append_plain(step, results, is_plain), [], [])
        for index in where(is_good & ~is_plain):
            self._advance(step, results, index, stats, update)
        for group, snapshots in step.snapshots.items():
            self._caches[group].end_step(snapshots)
        return update

    def _append_plain(self, step: Step, results: StepResults, is_plain: np.ndarray) -> Outputs:
        """Do what `_advance` would for entries of one token, in far fewer Python calls.

        Those whose token is a stop are left alone, and taken out of `is_plain`.
        """
        slots, all_slots = self._slots, step.plan.entries.slot
        may_stop = slots.num_stopping.take(results.next_token, mode="clip") > 0
        for index in where(is_plain & may_stop):
            stop_tokens = step.sequences[index].request.stop_tokens
            is_plain[index] = results.next_token.item(index) not in stop_tokens
        plain, tokens = all_slots[is_plain], results.next_token[is_plain].tolist()
        deque(map(list.append, slots.tokens[plain].tolist(), tokens), 0)  # A loop is twice as slow.
        has_filled = is_plain & (results.position % self._config.block_size == 0)
        for sequence in step.sequences[has_filled].tolist():
            self._caches[sequence.group].cache(sequence, len(sequence.tokens) - 1)
        names, cached_tokens = slots.request_ids[plain], slots.cached_tokens[plain]
        return Outputs([], names.tolist(), tokens, cached_tokens.tolist())

    def _advance(
        self, step: Step, results: StepResults, index: int, stats: SchedulerStats, update: Update
    ) -> None:
        sequence, entry = step.sequences[index], step.plan.entry(index)
        extras, given = results.extras.get(index) or Extras(), results.tokens(step.plan, index)
        end = results.position.item(index)
        start = end - entry.num_tokens - results.accepted.item(index)
        if extras.prompt_logprobs:  # It replaces, because a preempted prompt is computed again.
            sequence.prompt_logprobs[start:] = extras.prompt_logprobs
        if extras.replayed:
            done = end + 1 - len(extras.replayed) - sequence.request.sampling.answer_start
            sequence.replayed[done:] = extras.replayed
        if not given:
            self._cache(step, sequence, start, end)
            return
        drafts = step.lookups.get(entry.slot, []) if sequence.proposer else sequence.drafts
        if drafts and self._policy:
            self._policy.learn(sequence, drafts, given)
        if drafts and entry.num_drafts:
            stats.draft_runs += 1
            stats.draft_tokens += entry.num_drafts
            stats.accepted_tokens += len(given) - 1
        if not sequence.proposer:
            proposed = results.drafts[index, : entry.num_to_propose].tolist()
            sequence.drafts = [] if INVALID in proposed else proposed

        tokens, finish_reason, loop_start = _append(sequence, given)
        self._cache(step, sequence, start, len(sequence.tokens) - 1)
        rewound_to = None
        if loop_start is not None:
            rewound_to = _leave_loop(sequence, loop_start, stats, update)
            finish_reason = None if rewound_to else "length"
        if finish_reason:
            update.ended.append(sequence)
        prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, []
        output = RequestOutput(
            sequence.request.id,
            tokens,
            sequence.cached_tokens,
            finish_reason,
            logprobs=extras.logprobs,
            prompt_logprobs=prompt_logprobs,
            rewound_to=rewound_to,
            routed_experts=extras.routed_experts,
            prompt_routed_experts=extras.prompt_routed_experts,
            digests=extras.digests,
            replayed=sequence.replayed,
        )
        update.outputs.others.append(output)

    def _cache(self, step: Step, sequence: Sequence, start: int, end: int) -> None:
        (cache := self._caches[sequence.group]).cache(sequence, end)
        if snapshots := step.snapshots.get(sequence.group):
            cache.cache_snapshots(snapshots, sequence, start, end)


def _append(sequence: Sequence, given: list[int]) -> tuple[list[int], str | None, int | None]:
    """Returns the tokens that are kept, the finish reason, and where any loop began."""
    tokens_left = sequence.max_length - len(sequence.tokens)
    tokens, finish_reason = apply_stops(given, sequence.request.stop_tokens, tokens_left)
    for kept, token in enumerate(tokens, 1):
        began = sequence.append(token)
        # An answer that ends with this very token is left alone.
        if began is not None and (kept < len(tokens) or not finish_reason):
            return tokens[:kept], None, began
    return tokens, finish_reason, None


def _leave_loop(
    sequence: Sequence, start: int, stats: SchedulerStats, update: Update
) -> int | None:
    """Cut the answer back to before the loop, and return its new length. None if it must end."""
    assert sequence.loop_detector
    found = sequence.loop_detector.roll_back(sequence.tokens, start)
    outcome = found if isinstance(found, LoopOutcome) else LoopOutcome.REWOUND
    stats.loops[outcome] += 1
    log.warning("content loop", request=sequence.request.id, outcome=outcome.value, at=start)
    if isinstance(found, LoopOutcome):
        return None
    sequence.truncate(found.position + 1)
    update.rewinds.append(
        Rewind(sequence, found.position, found.ring_index if found.saved else None)
    )
    return sequence.num_generated
