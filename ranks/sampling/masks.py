"""The masks of allowed tokens for a step. Rank 0 makes them, and broadcasts them to all ranks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec

from lockstep.ranks.sampling.constraints import Constraints
from lockstep.ranks.sampling.grammar import MASK_TOO_COSTLY, MAX_MASK_SECONDS, PutOff
from lockstep.ranks.sampling.grammar_tracker import GrammarTracker
from lockstep.ranks.sampling.mask_jobs import MaskJob, Outcome, StepBudget, cannot_go_on
from lockstep.ranks.sampling.mask_thread import MaskThread
from lockstep.ranks.sampling.token_limits import TokenLimits
from lockstep.scheduler.request import Failure, Request
from lockstep.scheduler.scheduler import Scheduler
from lockstep.scheduler.sequence import Sequence
from lockstep.scheduler.slots import Step
from lockstep.scheduler.step_plan import StepPlan, StepResults, where


class StepMasks(msgspec.Struct, array_like=True):
    masks: list[bytes] = []  # All different. Each has one bit for each token, lowest first.
    # The index of each row's mask, if it has one: by the row's place among the step's logits, or
    # in a replay by its `replay_key`.
    by_row: dict[int, int] = {}


def replay_key(plan: StepPlan, index: int) -> int:
    """Return the key of an entry's first row. Its other rows have those that follow."""
    return int(plan.first_logits[-1] + plan.first_rows[index])


class MadeMasks(NamedTuple):
    masks: StepMasks
    # The jobs that ended early, each with the first row that got no mask, and why.
    cut_short: list[tuple[MaskJob, int, Failure | type[PutOff]]]


class MaskMaker:
    """Keeps each sequence's `Constraints`, from its first mask until `remove`."""

    def __init__(self, scheduler: Scheduler, grammars: GrammarTracker | None) -> None:
        self._scheduler = scheduler
        self._grammars = grammars
        self._constraints: dict[Sequence, Constraints] = {}
        self._limits = WeakValueDictionary[str, TokenLimits]()  # A request's choices share one.

    def remove(self, sequence: Sequence) -> None:
        self._constraints.pop(sequence, None)

    def make_masks(self, step: Step) -> MadeMasks:
        """The step before must have been applied, so that each sequence has all its tokens."""
        jobs = list(self._jobs(step))
        done = [(job, job.fill()) for job in jobs if not job.constraints.grammar]
        if with_grammar := [job for job in jobs if job.constraints.grammar]:
            done += self._fill_within_budget(with_grammar)

        indexes: dict[bytes, int] = {}
        by_row = {}
        for job, _ in done:
            for row, bits in enumerate(job.masks, job.offset):
                if bits is not None:
                    by_row[row] = indexes.setdefault(bits, len(indexes))
        cut_short = [(job, len(job.masks), outcome) for job, outcome in done if outcome]
        return MadeMasks(StepMasks(list(indexes), by_row), cut_short)

    def apply_failures(self, step: Step, made: MadeMasks, results: StepResults) -> None:
        """Fail or put off each sequence that came as far as a row whose mask was not made."""
        for job, row, outcome in made.cut_short:
            if not _has_come_to(row, job, step.plan, results):
                continue
            if isinstance(outcome, Failure):  # Even if it has since been preempted.
                results.failures[job.index] = outcome
            elif self._scheduler.slots.is_live(step)[job.index]:
                assert self._grammars
                self._grammars.put_off(job.sequence)
                job.sequence.masked_rows = max(job.sequence.masked_rows // 2, 1)

    def rewind(self, sequence: Sequence) -> None:
        if constraints := self._constraints.get(sequence):
            constraints.restart()

    def _jobs(self, step: Step) -> Iterator[MaskJob]:
        plan, entries = step.plan, step.plan.entries
        is_sampled = entries.needs_sampler
        if plan.prompt_tokens:
            is_sampled |= entries.replays
        for index in where(is_sampled & self._scheduler.slots.is_live(step)):
            if not _may_have_masks(sequence := step.sequences[index]):
                continue
            tokens, answer_start = sequence.tokens, sequence.request.sampling.answer_start
            length, offset = len(tokens), plan.first_logits.item(index)
            if answer_start:
                first = (entry := plan.entry(index)).first_replayed(answer_start)
                length, offset = entry.start + first + 1, replay_key(plan, index) + first
                if not _agree(sequence.replayed, tokens[answer_start:length]):
                    continue  # The rest counts for nothing, and its grammar may not allow it.
                drafts = tokens[length : entry.start + entry.num_tokens]
            else:
                drafts = self._scheduler.drafts_of(step, index)
            yield MaskJob(index, offset, sequence, self._caught_up(sequence, length), drafts)

    def _caught_up(self, sequence: Sequence, length: int) -> Constraints:
        """Return the sequence's constraints, with its first `length` tokens behind them."""
        if (constraints := self._constraints.get(sequence)) is None:
            request, grammars = sequence.request, self._grammars
            has_grammar = request.sampling.grammar is not None
            constraints = self._constraints[sequence] = Constraints(
                request,
                self._scheduler.config.vocab_size,
                grammars.grammar(sequence) if grammars and has_grammar else None,
                self._shared_limits(request),
            )
        if constraints.length > length:  # A replay that was preempted begins again.
            constraints.restart()
        for token in sequence.tokens[constraints.length : length]:
            constraints.push(token)
        return constraints

    def _shared_limits(self, request: Request) -> TokenLimits | None:
        key, params = request.parent_id, request.sampling
        if not params.has_token_limits:
            return None
        if (limits := self._limits.get(key)) is None:
            limits = self._limits[key] = TokenLimits(params, self._scheduler.config.vocab_size)
        return limits

    def _fill_within_budget(self, jobs: list[MaskJob]) -> list[tuple[MaskJob, Outcome]]:
        """Make grammars' masks, the cheapest first, within the budgets of a mask and of a step."""
        grammars = self._grammars
        assert grammars
        jobs.sort(key=lambda job: (grammars.debt(job.sequence), job.sequence.arrival))
        budget = StepBudget()
        done: list[tuple[MaskJob, Outcome]] = []
        while rest := jobs[len(done) :]:
            finished = MaskThread(budget.fill, rest).run()
            for job, (outcome, excess) in zip(rest, finished, strict=False):
                done.append((job, outcome))
                if excess is not None:
                    grammars.charge(job.sequence, excess)
            if len(finished) < len(rest):
                done.append(self._abandon(rest[len(finished)]))
                grammars.charge(done[-1][0].sequence, MAX_MASK_SECONDS)
                budget = StepBudget(budget.seconds_left - MAX_MASK_SECONDS)
        return done

    def _abandon(self, job: MaskJob) -> tuple[MaskJob, Outcome]:
        """Give up a job whose thread is stuck, and all that the thread can still touch."""
        assert self._grammars
        self._grammars.abandon(job.sequence)
        self.remove(job.sequence)  # It goes on with new constraints if that row was not needed.
        return replace(job, masks=list(job.masks)), cannot_go_on(MASK_TOO_COSTLY)


def _agree(replayed: list[tuple[int, int]], tokens: list[int]) -> bool:
    return [token for token, _ in replayed[: len(tokens)]] == tokens


def _has_come_to(row: int, job: MaskJob, plan: StepPlan, results: StepResults) -> bool:
    if not job.sequence.request.sampling.answer_start:
        return len(results.tokens(plan, job.index)) > row
    extras = results.extras.get(job.index)
    return bool(extras and _agree(extras.replayed, job.drafts[:row]))


def _may_have_masks(sequence: Sequence) -> bool:
    params = sequence.request.sampling
    limits = params.grammar is not None or params.has_token_limits or params.min_tokens
    return bool(limits or params.reasoning or sequence.loop_detector)
