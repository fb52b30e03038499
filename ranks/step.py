"""The step: announce, verify, propose, verdict.

Every rank runs this same code, and the plan alone decides which collectives run.
"""

import logging
from collections.abc import Callable

import msgspec
import structlog
import torch

from collectives.order import Phase
from ranks.crosscheck.drills import Drills
from ranks.crosscheck.exchange import CrossCheck
from ranks.crosscheck.results import ResultLayout
from ranks.runner.model_runner import ModelRunner
from ranks.sampling.gather_logits import compute_prompt_logprobs, sample_on_host
from ranks.sampling.sampler import Sampler
from ranks.tracing.flight_recorder import FlightRecorder
from ranks.tracing.phase_timer import PhaseTimer
from scheduler.step_plan import SequenceResult, StepPlan

log = structlog.get_logger()


class Executor:
    """Runs plans on one rank, in lockstep with the executors of all other ranks."""

    def __init__(self, runner: ModelRunner, drills: Drills, recorder: FlightRecorder) -> None:
        self.runner = runner
        self.group = runner.group
        self.group.on_collective = recorder.collective
        self.cross_check = CrossCheck(self.group, recorder)
        self.timer = PhaseTimer()
        # Rank 0's engine sets these two.
        self.sampler: Sampler | None = None
        self.while_device_works: Callable[[], None] = lambda: None
        self._drills = drills
        self._recorder = recorder
        self._log_steps = log.is_enabled_for(logging.DEBUG)
        self._plan_decoder = msgspec.msgpack.Decoder(StepPlan)
        self._next_step = 0

    @torch.inference_mode()
    def step(self, plan: StepPlan | None) -> tuple[StepPlan, list[SequenceResult]]:
        """Run the plan that rank 0 passes. All ranks return that plan and the same results."""
        self.group.begin(self._next_step)
        self._enter(Phase.ANNOUNCE)
        plan = self._announce(plan)
        if not plan.entries:
            return plan, []
        batch = self.runner.prepare_batch(plan)

        self._enter(Phase.VERIFY)
        self._drills.corrupt_state(plan)
        verified = self.runner.verify(batch)
        sample_on_host(plan, verified, self.runner, self.sampler)
        compute_prompt_logprobs(plan, verified, self.runner, self.sampler)
        self._drills.corrupt_sampled_tokens(plan, verified.sampled_tokens)

        self._enter(Phase.PROPOSE)
        on_device = self.runner.propose(batch, verified)

        self._enter(Phase.VERDICT)
        layout, digest = ResultLayout(plan, self.runner.result_shape(batch)), self.group.digest()
        self.while_device_works()
        on_host = self.runner.read(on_device)
        results = self.cross_check.exchange(layout, digest, on_host)

        self._next_step = plan.step + 1
        if self._log_steps:
            self._log_step(layout, on_host.tolist())
        return plan, results

    def run_worker(self) -> None:
        """On a rank other than 0: run rank 0's plans, until one says to shut down."""
        while True:
            plan, _ = self.step(None)
            if plan.shutdown:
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

    def _log_step(self, layout: ResultLayout, values: list[int]) -> None:
        indexes = range(len(layout.plan.entries))
        verdicts = [layout.rank_verdict(index, values).verdict for index in indexes]
        log.debug("step", collectives=self.group.trace, verdicts=verdicts)
