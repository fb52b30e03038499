"""The step: announce, verify, propose, verdict.

Every rank runs this same code, and the plan alone decides which collectives run.
"""

from collections.abc import Callable

import msgspec
import structlog
import torch

from lockstep.collectives.group import Group
from lockstep.collectives.order import Phase
from lockstep.ranks.crosscheck.argmax_audit import ArgmaxAudit
from lockstep.ranks.crosscheck.drills import Drills
from lockstep.ranks.crosscheck.exchange import CrossCheck
from lockstep.ranks.crosscheck.results import ResultLayout
from lockstep.ranks.runner.model_runner import ModelRunner
from lockstep.ranks.sampling.logprobs import add_logprobs
from lockstep.ranks.sampling.masks import StepMasks
from lockstep.ranks.sampling.sampler import Sampler
from lockstep.ranks.tracing.flight_recorder import FlightRecorder
from lockstep.ranks.tracing.phase_timer import PhaseTimer
from lockstep.scheduler.commands import Command, CommandResult
from lockstep.scheduler.step_plan import SequenceResult, StepPlan


class Executor:
    """Runs plans on one rank, in lockstep with the executors of all other ranks."""

    def __init__(self, group: Group, recorder: FlightRecorder) -> None:
        """It has no model until `attach`, as after `detach`."""
        self.group = group
        self.group.on_collective = recorder.collective
        self.cross_check = CrossCheck(self.group, recorder)
        self.timer = PhaseTimer()
        # Rank 0's engine sets these two.
        self.while_device_works: Callable[[], None] = lambda: None
        self.make_masks: Callable[[StepPlan], StepMasks] = lambda plan: StepMasks()
        # Start-up sets this. It runs a plan's command, and is given the plan's step.
        self.run_command: Callable[[Command, int], CommandResult]
        self.expert_load: list[list[int]] = []  # As the last plan that asked for it found it.
        self.rows_per_group = 0  # In the last step, with any padding.
        self._recorder = recorder
        self._plan_decoder = msgspec.msgpack.Decoder(StepPlan)
        self._next_step = 0

    def attach(self, runner: ModelRunner, drills: Drills) -> None:
        """Run the steps from now on with this runner's model."""
        self.runner, self._drills = runner, drills
        self.sampler = Sampler(runner.decoder, runner.scheduler_config)
        self.sampler.before_sampling = drills.corrupt_logits
        self.sampler.make_masks = lambda plan: self.make_masks(plan)

    def detach(self) -> None:
        """Let go of the model. Until the next `attach`, a plan may have no entries."""
        del self.runner, self.sampler, self._drills

    @property
    def has_model(self) -> bool:
        return hasattr(self, "runner")

    @torch.inference_mode()
    def step(self, plan: StepPlan | None) -> tuple[StepPlan, list[SequenceResult]]:
        """Run the plan that rank 0 passes. All ranks return that plan and the same tokens."""
        self.group.begin(self._next_step)
        self._enter(Phase.ANNOUNCE)
        plan = self._announce(plan)
        if plan.gather_expert_load:
            self.expert_load = self.runner.gather_expert_load()
        if not plan.entries:
            return plan, []
        batch = self.runner.prepare_batch(plan)
        self.rows_per_group = len(batch.metadata.tokens)

        self._enter(Phase.VERIFY)
        with self._drills.damaging(plan), self.cross_check.counting_sent_words():
            verified = self.runner.verify(batch)
        audit = ArgmaxAudit.begin(plan, verified)
        scores = self.sampler.sample(plan, batch, verified)
        self._drills.corrupt_sampled_tokens(plan, verified.sampled_tokens)

        self._enter(Phase.PROPOSE)
        on_device = self.runner.propose(batch, verified)

        self._enter(Phase.VERDICT)
        layout, digest = ResultLayout(plan, self.runner.result_shape(batch)), self.group.digest()
        faults = self.cross_check.slots.check_plan(plan)
        self.while_device_works()
        on_host = self.runner.read(on_device)
        faults |= audit.faults(self.runner.decoder.lm_head.shard.start) if audit else {}
        results = self.cross_check.exchange(layout, digest, on_host, faults)

        self.sampler.slots.commit(plan, results)
        self._drills.end_step(plan, results)
        if scores and self.group.rank == 0:
            add_logprobs(results, scores, self.runner.read)
        self._next_step = plan.step + 1
        return plan, results

    def run_worker(self) -> None:
        """On a rank other than 0: run rank 0's plans, until one says to shut down."""
        while True:
            plan, _ = self.step(None)
            if plan.command:
                self.run_command(plan.command, plan.step)
            elif plan.shutdown:
                return

    def _enter(self, phase: Phase) -> None:
        self.group.enter(phase)
        self._recorder.enter(self._next_step, phase)
        self.timer.enter(phase.name.lower())

    def _announce(self, plan: StepPlan | None) -> StepPlan:
        message = self.group.broadcast(msgspec.msgpack.encode(plan) if plan else b"")
        plan = plan or self._plan_decoder.decode(message)
        if plan.entries:
            self._recorder.plan(message)
            structlog.contextvars.bind_contextvars(step=plan.step)
        return plan
