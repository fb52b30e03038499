"""The step. Every rank runs this same code, and the plan alone decides which collectives run."""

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
    def __init__(self, device: ModelRunner, drills: Drills, recorder: FlightRecorder) -> None:
        self.runner = device
        self.group = device.group
        self.group.on_collective = recorder.collective
        self.cross_check = CrossCheck(self.group, recorder)
        self.timer = PhaseTimer()
        # Only rank 0 sets these two.
        self.sampler: Sampler | None = None
        self.while_device_works: Callable[[], None] = lambda: None
        self._drills = drills
        self._recorder = recorder
        self._tracing = log.is_enabled_for(logging.DEBUG)
        self._plans = msgspec.msgpack.Decoder(StepPlan)
        self._next_step = 0

    @torch.inference_mode()
    def step(self, plan: StepPlan | None) -> tuple[StepPlan, list[SequenceResult]]:
        """Rank 0 brings the plan. All ranks leave with it, and with the same verdicts."""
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
        results = self.runner.propose(batch, verified)

        self._enter(Phase.VERDICT)
        layout, digest = ResultLayout(plan, self.runner.result_shape(batch)), self.group.digest()
        self.while_device_works()
        results = self.runner.read(results)
        outcomes = self.cross_check.exchange(layout, digest, results)

        self._next_step = plan.step + 1
        if self._tracing:
            values = results.tolist()
            verdicts = [layout.rank_verdict(i, values).verdict for i in range(len(outcomes))]
            log.debug("step", collectives=self.group.trace, verdicts=verdicts)
        return plan, outcomes

    def _enter(self, phase: Phase) -> None:
        self.group.enter(phase)
        self._recorder.enter(self._next_step, phase)
        self.timer.enter(phase.name.lower())

    def _announce(self, plan: StepPlan | None) -> StepPlan:
        message = self.group.broadcast(msgspec.msgpack.encode(plan) if plan else b"")
        plan = plan or self._plans.decode(message)
        if plan.entries:
            self._recorder.plan(message)
            structlog.contextvars.bind_contextvars(step=plan.step)
        return plan
