"""The loop around the step: rank 0 leads, the workers follow."""

import os
import signal
from types import FrameType

import structlog

from ranks.link import Link
from ranks.messages import Abort, Goodbye, Update
from ranks.step import Executor
from scheduler.plan import StepPlan
from scheduler.request import Code, Failure, Output, Request
from scheduler.scheduler import Scheduler

log = structlog.get_logger()

SHUTTING_DOWN = Failure(Code.UNAVAILABLE, "The server is shutting down.")


def follow(executor: Executor) -> None:
    # Only rank 0 decides when to stop: a worker that left early would cut its drain short.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    while not executor.step(None)[0].last:
        pass


class Leader:
    def __init__(
        self, executor: Executor, scheduler: Scheduler, link: Link, step_timeout: float
    ) -> None:
        self._executor = executor
        self._scheduler = scheduler
        self._link = link
        # When idle, empty plans keep every wait bounded and show that all ranks are still there.
        self._heartbeat = min(1.0, step_timeout / 4)
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._aborts: list[str] = []  # They wait for the step in flight.
        self._refusals: list[Output] = []
        self._draining = False
        self._stopping = False
        executor.sampling_of = scheduler.sampling
        executor.while_device_works = self._prepare
        executor.group.on_progress = link.pulse
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)

    def run(self) -> None:
        """Until SIGINT, the front end's goodbye, or SIGTERM and then the last open request."""
        scheduler, check = self._scheduler, self._executor.cross_check
        while not (self._stopping or (self._draining and scheduler.idle)):
            self._take_in(self._heartbeat if scheduler.idle else 0)
            while self._aborts:
                scheduler.abort(self._aborts.pop())
            outputs = scheduler.update(*self._executor.step(scheduler.schedule()))
            self._link.send(Update(outputs + self._refusals, scheduler.counts(), self._draining))
            self._refusals.clear()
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
                case Request():
                    if refusal := SHUTTING_DOWN if self._draining else self._scheduler.add(message):
                        self._refusals.append(Output(message.id, failure=refusal))
                case Abort():
                    self._aborts.append(message.request)
                    if message.answered:
                        self._executor.cross_check.request_finished()
                case Goodbye():
                    self._stopping = True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._draining = True
        self._stopping |= number == signal.SIGINT
