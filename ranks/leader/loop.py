"""Rank 0's serving loop: feeds the front end's requests to the engine, and sends back outputs."""

import time

from lockstep.collectives.order import Disagreement
from lockstep.ranks.engine import Engine
from lockstep.ranks.leader.channel import FrontendChannel
from lockstep.ranks.leader.protocol import (
    Abort,
    Control,
    ControlDone,
    ExpertLoad,
    Shutdown,
    Started,
    StepUpdate,
    Submit,
)
from lockstep.scheduler.commands import CommandResult
from lockstep.scheduler.step_plan import StepPlan

GRAMMAR_POLL_SECONDS = 0.003
EXPERT_LOAD_SECONDS = 1.0
# News of a stop takes another way to the front end, and must not overtake the last step's errors.
LAST_OUTPUTS_SECONDS = 0.25


class Leader:
    def __init__(self, engine: Engine, channel: FrontendChannel, step_timeout: float) -> None:
        self._engine = engine
        self._channel = channel
        # When idle, empty plans keep every wait bounded and show that all ranks are still there.
        self._heartbeat_seconds = min(1.0, step_timeout / 4)
        self._shutdown: Shutdown | None = None
        self._control: Control | None = None
        self._expert_load_sent = (0, 0.0)  # The step, and the time.
        engine.poll_requests = lambda: self._receive(wait=0)
        engine.on_plan = self._send_started

    def run(self) -> int:
        """Serve until the front end asks to shut down. Returns the exit status that it gives."""
        while self._shutdown is None:
            self._receive(wait=self._begin_wait())
            self._step()
            if self._control:
                self._run_control(self._control)
        self._engine.stop_workers()
        return self._shutdown.status

    def _begin_wait(self) -> float:
        """Return how long to wait for a message before the next step, and count that as idle."""
        engine = self._engine
        if engine.scheduler.has_work:
            return 0
        engine.executor.timer.enter("idle")
        return GRAMMAR_POLL_SECONDS if engine.has_unfinished_requests else self._heartbeat_seconds

    def _receive(self, wait: float) -> None:
        for message in self._channel.receive(wait):
            match message:
                case Submit():
                    for request in message.unpack():
                        self._engine.add_request(request, tokens_are_valid=True)
                case Abort():
                    self._engine.abort_request(message.request_id, message.answered)
                case Control():
                    self._control = message
                case Shutdown():
                    self._shutdown = message

    def _step(self) -> None:
        engine = self._engine
        outputs, plan, _, began = engine.step()
        stats, phase_seconds = engine.scheduler.stats(), engine.executor.timer.seconds
        self._channel.send(StepUpdate(outputs, stats, phase_seconds))
        self._send_expert_load(plan.step, began)
        try:
            engine.check_health()
        except Disagreement:
            time.sleep(LAST_OUTPUTS_SECONDS)
            raise

    def _run_control(self, control: Control) -> None:
        engine, self._control = self._engine, None
        engine.scheduler.abort_all()
        if control.reset_prefix_cache:
            engine.scheduler.reset_prefix_cache()
        result = engine.run_command(control.command) if control.command else CommandResult()
        self._channel.send(StepUpdate([], engine.scheduler.stats(), engine.executor.timer.seconds))
        self._channel.send(ControlDone(result))

    def _send_started(self, plan: StepPlan) -> None:
        if started := [entry.request_id for entry in plan.entries if entry.starts_slot]:
            self._channel.send(Started(started, time.monotonic()))

    def _send_expert_load(self, step: int, now: float) -> None:
        """Send the counts now and then while busy, and once more on becoming idle."""
        sent_step, sent_at = self._expert_load_sent
        due = now - sent_at > EXPERT_LOAD_SECONDS or self._engine.scheduler.idle
        if due and step != sent_step and self._engine.executor.has_model:
            self._expert_load_sent = step, now
            self._channel.send(ExpertLoad(*self._engine.expert_load()))
