"""The step: announce, verify, propose, verdict.

Every rank runs this same code, and the plan alone decides which collectives run. A step's verdicts
may be exchanged after the next step has been launched, so that the device never waits for a host.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import msgspec
import structlog
import torch
from torch import Tensor

from lockstep.collectives.group import Group
from lockstep.collectives.order import Phase, Tag
from lockstep.model.batch import Batch
from lockstep.ranks.crosscheck.argmax_audit import ArgmaxAudit
from lockstep.ranks.crosscheck.drills import Drills
from lockstep.ranks.crosscheck.exchange import CrossCheck
from lockstep.ranks.crosscheck.results import ResultLayout
from lockstep.ranks.crosscheck.sums import MODULUS
from lockstep.ranks.runner.inputs import InFlight
from lockstep.ranks.runner.model_runner import Mark, ModelRunner, VerifyOutput
from lockstep.ranks.runner.slot_table import Rows, SlotTable
from lockstep.ranks.sampling.masks import StepMasks
from lockstep.ranks.sampling.sampler import Findings, Sampler
from lockstep.ranks.tracing.flight_recorder import FlightRecorder
from lockstep.ranks.tracing.phase_timer import PhaseTimer
from lockstep.scheduler.commands import Command, CommandResult
from lockstep.scheduler.step_plan import StepPlan, StepResults

NO_MASKS = StepMasks()


class Commands(Protocol):
    def run(self, command: Command, step: int) -> CommandResult: ...


class Loaded(NamedTuple):
    """What lasts as long as one set of weights."""

    runner: ModelRunner
    drills: Drills
    sampler: Sampler
    slots: SlotTable


@dataclass(slots=True)
class Launched:
    """A step whose forward pass the device has been given."""

    rows: Rows
    batch: Batch
    verified: VerifyOutput
    sent_words: int | None  # See `RankResults`.
    collectives: list[Tag]


@dataclass(slots=True)
class Proposed:
    """A step that the device has been given in full. Its tensors are on their way to the host."""

    rows: Rows
    layout: ResultLayout
    in_flight: InFlight
    results: Tensor
    findings: Findings  # These two are only for rank 0.
    routed: Tensor | None
    audit: ArgmaxAudit | None
    is_done: Mark
    sent_words: int | None
    collectives: list[Tag]


class Begun(NamedTuple):
    plan: StepPlan
    launched: Launched | None  # None if the plan has no entries.
    results: StepResults | None  # Those of the step before.
    expert_load: list[list[int]] | None


class Ended(NamedTuple):
    in_flight: Proposed | None
    results: StepResults | None


class Executor:
    """Runs plans on one rank. For each, all ranks call `begin`, and then `end`."""

    def __init__(
        self,
        group: Group,
        recorder: FlightRecorder,
        on_mismatch: Callable[[int], None] = lambda step: None,
    ) -> None:
        """It has no model until `attach`, as after `detach`."""
        self.group = group
        self.cross_check = CrossCheck(group, recorder, on_mismatch)
        self.timer = PhaseTimer()
        self.loaded: Loaded | None = None
        self._recorder = recorder
        self._plan_decoder = msgspec.msgpack.Decoder(StepPlan)
        self._next_step = 0

    def begin(self, plan: StepPlan | None, before: Proposed | None = None) -> Begun:
        """Announce a step and launch it, and then finish the step `before`, which is in flight."""
        plan = self.announce(plan)
        load = self.runner.gather_expert_load() if plan.gather_expert_load else None
        launched = self.launch(plan, before) if plan.columns else None
        return Begun(plan, launched, self.finish(before) if before else None, load)

    def end(self, step: Begun, masks: StepMasks = NO_MASKS) -> Ended:
        """Sample and propose, and finish the step unless it is to stay in flight."""
        proposed = self.propose(step.launched, masks) if step.launched else None
        if proposed is None or step.plan.runs_ahead:
            return Ended(proposed, None)
        return Ended(None, self.finish(proposed))

    def run_worker(self, commands: Commands | None = None) -> None:
        """On a rank other than 0: follow rank 0's plans, until one says to shut down."""
        in_flight = None
        while not (step := self.begin(None, in_flight)).plan.shutdown:
            in_flight = self.end(step).in_flight
            if step.plan.command and commands:
                commands.run(step.plan.command, step.plan.step)

    def announce(self, plan: StepPlan | None) -> StepPlan:
        """Return the plan that rank 0 passes, on all ranks."""
        self.group.begin(self._next_step)
        self._enter(self._next_step, Phase.ANNOUNCE)
        message = self.group.broadcast(msgspec.msgpack.encode(plan) if plan else b"")
        return plan or self._plan_decoder.decode(message)

    @torch.inference_mode()
    def launch(self, plan: StepPlan, before: Proposed | None = None) -> Launched:
        """Verify. The tokens that follow the step `before` are read from its results."""
        runner, drills, _, slots = self._model
        self._recorder.plan(rows := slots.begin(plan))
        self._next_step = plan.step + 1
        batch = runner.prepare_batch(rows, before.in_flight if before else None)
        self._enter(plan.step, Phase.VERIFY, self.group.trace)
        words = self.group.sent_words
        with drills.damaging(rows, runner.block_tables, batch.metadata.tokens.shape[0]):
            verified = runner.verify(batch)
        # A drafter's sums are not checked.
        words = None if words is None else ((self.group.sent_words or 0) - words) % MODULUS
        return Launched(rows, batch, verified, words, self.group.trace)

    @torch.inference_mode()
    def propose(self, step: Launched, masks: StepMasks = NO_MASKS) -> Proposed:
        """Sample, take this rank's own verdicts, and draft. The step before must have finished."""
        runner, drills, sampler, slots = self._model
        rows, plan, batch, verified = step.rows, step.rows.plan, step.batch, step.verified
        self._enter(plan.step, Phase.VERIFY, step.collectives)
        slots.resolve(rows)
        audit = ArgmaxAudit.begin(plan, verified)
        findings = sampler.sample(rows, batch, verified, masks)
        drills.corrupt_sampled_tokens(rows, verified.sampled_tokens)
        self._enter(plan.step, Phase.PROPOSE)
        runner.reject_dropped_drafts(rows, batch, verified)
        results = runner.propose(batch, verified)
        layout, is_leader = ResultLayout(plan, runner.result_shape(batch)), self.group.rank == 0
        return Proposed(
            rows,
            layout,
            InFlight(results, layout.first_verdict_on_device, layout.width),
            runner.fetch(results),
            [each._replace(values=runner.fetch(each.values)) for each in findings if is_leader],
            runner.fetch_routing(batch) if is_leader else None,
            audit,
            runner.mark(),
            step.sent_words,
            self.group.trace,
        )

    @torch.inference_mode()
    def finish(self, step: Proposed) -> StepResults:
        """Wait for the device, and exchange the verdicts. All ranks return the same tokens."""
        runner, drills, sampler, slots = self._model
        rows, plan = step.rows, step.rows.plan
        self._enter(plan.step, Phase.VERDICT, step.collectives)
        runner.wait(step.is_done)
        faults = step.audit.faults(runner.decoder.lm_head.shard.start) if step.audit else {}
        values = step.layout.widen(step.results.numpy())
        results = self.cross_check.exchange(rows, step.layout, values, faults, step.sent_words)
        slots.commit(plan, results)
        sampler.slots.commit(plan, results)
        drills.end_step(rows, results)
        for each in step.findings:
            each.add_to(results)
        results.routed = None if step.routed is None else step.routed.numpy()
        return results

    def step(self, plan: StepPlan | None) -> StepResults:
        """Run one whole step with no masks. Rank 0 passes the plan, and all ranks call this."""
        return self.finish(self.propose(self.launch(self.announce(plan))))

    def attach(self, runner: ModelRunner, drills: Drills) -> None:
        """Run the steps from now on with this runner's model. All slots must start anew."""
        config = runner.scheduler_config
        sampler = Sampler(runner.decoder, config, drills)
        self.loaded = Loaded(runner, drills, sampler, SlotTable(config))

    def swap_runner(self, runner: ModelRunner) -> ModelRunner:
        """Run the same model with another runner, and return the last."""
        last, self.loaded = self.runner, self._model._replace(runner=runner)
        return last

    def detach(self) -> None:
        """Let go of the model. Until the next `attach`, a plan may have no entries."""
        self.loaded = None

    @property
    def runner(self) -> ModelRunner:
        return self._model.runner

    @property
    def _model(self) -> Loaded:
        assert self.loaded
        return self.loaded

    def _enter(self, step: int, phase: Phase, collectives: list[Tag] | None = None) -> None:
        """With the step's `collectives` so far, it comes back to that step from another."""
        if collectives is not None:
            self.group.begin(step, collectives)
            structlog.contextvars.bind_contextvars(step=step)
        self.group.enter(phase)
        self._recorder.enter(step, phase)
        self.timer.enter(phase.name.lower())
