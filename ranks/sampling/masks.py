"""The masks of allowed tokens for a step. Rank 0 makes them, and broadcasts them to all ranks."""

from dataclasses import replace
from weakref import WeakValueDictionary

import msgspec

from lockstep.ranks.sampling.constraints import Constraints
from lockstep.ranks.sampling.grammar import MASK_TOO_COSTLY, MAX_MASK_SECONDS
from lockstep.ranks.sampling.grammar_pacer import GrammarPacer
from lockstep.ranks.sampling.mask_jobs import MaskJob, Outcome, StepBudget, cannot_go_on
from lockstep.ranks.sampling.mask_thread import MaskThread
from lockstep.ranks.sampling.token_limits import TokenLimits
from lockstep.scheduler.request import Failure, Request, RequestOutput
from lockstep.scheduler.scheduler import Scheduler
from lockstep.scheduler.sequence import Sequence
from lockstep.scheduler.step_plan import SequenceResult, StepPlan


class StepMasks(msgspec.Struct, array_like=True):
    masks: list[bytes] = []  # All different. Each has one bit for each token, lowest first.
    by_row: dict[int, int] = {}  # For a row of the step's logits that has one, its mask's index.


class MaskMaker:
    """Keeps each sequence's `Constraints`, from its first mask until `remove`."""

    def __init__(self, scheduler: Scheduler, pacer: GrammarPacer | None) -> None:
        self._scheduler = scheduler
        self._pacer = pacer
        self._constraints: dict[Sequence, Constraints] = {}
        self._limits = WeakValueDictionary[str, TokenLimits]()  # A request's choices share one.
        # This step's jobs that ended early, each with the first row that got no mask, and why.
        self._cut_short: list[tuple[MaskJob, int, Outcome]] = []

    def remove(self, sequence: Sequence) -> None:
        self._constraints.pop(sequence, None)

    def make_masks(self, plan: StepPlan) -> StepMasks:
        plain: list[MaskJob] = []
        with_grammar: list[MaskJob] = []
        for index, (entry, offset) in enumerate(plan.with_logits_offsets()):
            if entry.is_sampled:
                sequence = self._scheduler.sequence(entry.request_id)
                job = MaskJob(index, offset, sequence, self._caught_up(sequence), entry.drafts)
                (with_grammar if job.constraints.grammar else plain).append(job)
        done = [(job, job.fill()) for job in plain]
        if with_grammar:
            done += self._fill_within_budget(with_grammar)

        indexes: dict[bytes, int] = {}
        by_row = {}
        for job, outcome in done:
            for row, bits in enumerate(job.masks, job.offset):
                if bits is not None:
                    by_row[row] = indexes.setdefault(bits, len(indexes))
            if outcome:
                self._cut_short.append((job, len(job.masks), outcome))
        return StepMasks(list(indexes), by_row)

    def apply_failures(
        self, plan: StepPlan, results: list[SequenceResult]
    ) -> tuple[StepPlan, list[SequenceResult]]:
        """Fail or put off each sequence that came as far as a row whose mask was not made.

        Returns the plan and the results for the scheduler, without those that are put off.
        """
        put_off = set()
        while self._cut_short:
            job, row, outcome = self._cut_short.pop()
            if len(results[job.index].tokens) <= row:
                continue
            if isinstance(outcome, Failure):
                results[job.index] = SequenceResult(failure=outcome)
            else:
                assert self._pacer
                self._pacer.put_off(job.sequence)
                put_off.add(job.index)
        if not put_off:
            return plan, results
        kept = [index for index in range(len(results)) if index not in put_off]
        return StepPlan(plan.step, [plan.entries[i] for i in kept]), [results[i] for i in kept]

    def follow_rewinds(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            if output.rewound_to:
                sequence = self._scheduler.sequence(output.request_id)
                if constraints := self._constraints.get(sequence):
                    constraints.restart()

    def _caught_up(self, sequence: Sequence) -> Constraints:
        """Return the sequence's constraints, with all of its answer pushed."""
        if (constraints := self._constraints.get(sequence)) is None:
            request, pacer = sequence.request, self._pacer
            has_grammar = request.sampling.grammar is not None
            constraints = self._constraints[sequence] = Constraints(
                request,
                self._scheduler.config.vocab_size,
                pacer.grammar(sequence) if pacer and has_grammar else None,
                self._shared_limits(request),
            )
        for token in sequence.tokens[constraints.length :]:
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
        pacer = self._pacer
        assert pacer
        jobs.sort(key=lambda job: pacer.debt(job.sequence))
        budget = StepBudget()
        done: list[tuple[MaskJob, Outcome]] = []
        while rest := jobs[len(done) :]:
            finished = MaskThread(budget.fill, rest).run()
            for job, (outcome, excess) in zip(rest, finished, strict=False):
                done.append((job, outcome))
                if excess is not None:
                    pacer.charge(job.sequence, excess)
            if len(finished) < len(rest):
                done.append(self._abandon(rest[len(finished)]))
                pacer.charge(done[-1][0].sequence, MAX_MASK_SECONDS)
                budget = StepBudget(budget.seconds_left - MAX_MASK_SECONDS)
        return done

    def _abandon(self, job: MaskJob) -> tuple[MaskJob, Outcome]:
        """Give up a job whose thread is stuck, and all that the thread can still touch."""
        assert self._pacer
        self._pacer.abandon(job.sequence)
        self.remove(job.sequence)  # It goes on with new constraints if that row was not needed.
        return replace(job, masks=list(job.masks)), cannot_go_on(MASK_TOO_COSTLY)
