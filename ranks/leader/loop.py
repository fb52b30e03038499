"""The loop around the step: rank 0 leads, the workers follow."""

import time

from ranks.leader.channel import FrontendChannel
from ranks.leader.protocol import Abort, ExpertLoad, Shutdown, StepUpdate, Submit
from ranks.sampling.admission import Admission
from ranks.sampling.grammar import GrammarCompiler
from ranks.sampling.sampler import Sampler
from ranks.step import Executor
from ranks.tracing.phase_timer import PhaseTimer
from scheduler.scheduler import Scheduler
from scheduler.step_plan import StepPlan

COMPILE_POLL_SECONDS = 0.003
LOAD_SECONDS = 1.0


def follow(executor: Executor) -> None:
    while not executor.step(None)[0].shutdown:
        pass


class Leader:
    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        compiler: GrammarCompiler,
        link: FrontendChannel,
        step_timeout: float,
    ) -> None:
        self._executor = executor
        self._scheduler = scheduler
        self._sampler = executor.sampler = Sampler(scheduler)
        self._intake = Admission(self._sampler, compiler)
        self._link = link
        # When idle, empty plans keep every wait bounded and show that all ranks are still there.
        self._heartbeat = min(1.0, step_timeout / 4)
        self._aborts: list[str] = []  # They wait for the step in flight.
        self._goodbye: Shutdown | None = None
        self._load_sent = (0, 0.0)  # The step, and the time.
        executor.while_device_works = self._prepare
        executor.timer = PhaseTimer()  # Without start-up.

    def run(self) -> int:
        """Until the front end says goodbye. Returns the exit status that it asks for."""
        while self._goodbye is None:
            self._turn()
        self._executor.step(StepPlan(0, shutdown=True))
        return self._goodbye.status

    def _turn(self) -> None:
        scheduler, intake, clock = self._scheduler, self._intake, self._executor.timer
        pause = COMPILE_POLL_SECONDS if intake.compiling else self._heartbeat
        if scheduler.idle:
            clock.enter("idle")
        self._take_in(pause if scheduler.idle else 0)
        clock.enter("schedule")
        while self._aborts:
            intake.abort(self._aborts[-1])
            scheduler.abort_request(self._aborts.pop())
        intake.admit_compiled()
        began = time.monotonic()
        plan, outcomes = self._executor.step(scheduler.schedule())
        clock.enter("schedule")
        scheduler.record_step_time(time.monotonic() - began)
        outputs = self._sampler.annotate(scheduler.update(plan, outcomes))
        # Refusals go first, so that one refused choice stops its siblings' tokens too.
        outputs = intake.take_refusals() + outputs
        started = [entry.request_id for entry in plan.entries if entry.starts_slot]
        self._link.send(StepUpdate(outputs, scheduler.stats(), began, started, clock.seconds))
        self._send_load(plan.step, began)
        if any(output.finish_reason for output in outputs):
            self._executor.cross_check.request_finished()
        self._executor.cross_check.raise_for_strikes()

    def _send_load(self, step: int, now: float) -> None:
        sent_step, sent_at = self._load_sent
        if step != sent_step and (now - sent_at > LOAD_SECONDS or self._scheduler.idle):
            device = self._executor.runner
            self._load_sent = step, now
            rows = device.read(device.decoder.expert_load).tolist()
            self._link.send(ExpertLoad(rows, device.decoder.rows_by_rank(rows)))

    def _prepare(self) -> None:
        """What the next plan needs that does not depend on this step's verdicts."""
        self._executor.timer.enter("schedule")
        self._take_in(0)
        self._scheduler.precompute_hashes()
        self._executor.timer.enter("verdict")

    def _take_in(self, wait: float) -> None:
        for message in self._link.receive(wait):
            match message:
                case Submit():
                    for request in message.requests:
                        self._intake.add(request)
                case Abort():
                    self._aborts.append(message.request_id)
                    if message.answered:
                        self._executor.cross_check.request_finished()
                case Shutdown():
                    self._goodbye = message
