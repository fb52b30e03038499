"""The loop around the step: rank 0 leads, the workers follow."""

import os
import signal
from types import FrameType

import structlog

from ranks.grammars import Compiler
from ranks.intake import Intake
from ranks.link import Link
from ranks.messages import Abort, Goodbye, Submit, Update
from ranks.sampling import Sampler
from ranks.step import Executor
from scheduler.plan import StepPlan
from scheduler.request import Code, Failure
from scheduler.scheduler import Scheduler

log = structlog.get_logger()

COMPILE_POLL_SECONDS = 0.003
SHUTTING_DOWN = Failure(Code.UNAVAILABLE, "The server is shutting down.")


def follow(executor: Executor) -> None:
    # Only rank 0 decides when to stop: a worker that left early would cut its drain short.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    while not executor.step(None)[0].last:
        pass


class Leader:
    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        compiler: Compiler,
        link: Link,
        step_timeout: float,
    ) -> None:
        self._executor = executor
        self._scheduler = scheduler
        self._sampler = executor.sampler = Sampler(scheduler)
        self._intake = Intake(self._sampler, compiler)
        self._link = link
        # When idle, empty plans keep every wait bounded and show that all ranks are still there.
        self._heartbeat = min(1.0, step_timeout / 4)
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._aborts: list[str] = []  # They wait for the step in flight.
        self._draining = False
        self._stopping = False
        executor.while_device_works = self._prepare
        executor.group.on_progress = link.pulse
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)

    def run(self) -> None:
        """Until SIGINT, the front end's goodbye, or SIGTERM and then the last open request."""
        scheduler, intake, check = self._scheduler, self._intake, self._executor.cross_check
        while not (self._stopping or (self._draining and scheduler.idle and not intake.compiling)):
            pause = COMPILE_POLL_SECONDS if intake.compiling else self._heartbeat
            self._take_in(pause if scheduler.idle else 0)
            while self._aborts:
                intake.abort(self._aborts[-1])
                scheduler.abort(self._aborts.pop())
            intake.admit_compiled()
            plan, outcomes = self._executor.step(scheduler.schedule())
            outputs = self._sampler.annotate(scheduler.update(plan, outcomes))
            # Refusals go first, so that one refused choice stops its siblings' tokens too.
            outputs = intake.take_refusals() + outputs
            self._link.send(Update(outputs, scheduler.counts(), self._draining))
            if any(output.finish for output in outputs):
                check.request_finished()
            check.raise_for_strikes()
            if self._launcher and os.getppid() != self._launcher:
                log.error("torchrun has gone")
                break
        self._executor.step(StepPlan(0, last=True))

    def _prepare(self) -> None:
        """What the next plan needs that does not depend on this step's verdicts."""
        self._take_in(0)
        self._scheduler.prepare()

    def _take_in(self, wait: float) -> None:
        for message in self._link.receive(wait):
            match message:
                case Submit():
                    for request in message.requests:
                        if self._draining:
                            self._intake.refuse(request, SHUTTING_DOWN)
                        else:
                            self._intake.add(request)
                case Abort():
                    self._aborts.append(message.request)
                    if message.answered:
                        self._executor.cross_check.request_finished()
                case Goodbye():
                    self._stopping = True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._draining = True
        self._stopping |= number == signal.SIGINT
