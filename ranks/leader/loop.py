"""Rank 0's serving loop: feeds the front end's requests to the engine, and sends back outputs."""

import time

from lockstep.collectives.order import Disagreement
from lockstep.ranks.engine import Engine, StepOutput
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
from lockstep.ranks.step import Commands
from lockstep.scheduler.commands import CommandResult
from lockstep.scheduler.request import Outputs

GRAMMAR_POLL_SECONDS = 0.003
EXPERT_LOAD_SECONDS = 1.0
# News of a stop takes another way to the front end, and must not overtake the last step's errors.
LAST_OUTPUTS_SECONDS = 0.25


class Leader:
    def __init__(
        self, engine: Engine, channel: FrontendChannel, commands: Commands, step_timeout: float
    ) -> None:
        self._engine = engine
        self._channel = channel
        self._commands = commands
        # When idle, empty plans keep every wait bounded and show that all ranks are still there.
        self._heartbeat_seconds = min(1.0, step_timeout / 4)
        self._shutdown: Shutdown | None = None
        self._control: Control | None = None
        self._expert_load_sent = 0.0  # When it last was.
        self._has_new_load = False

    def run(self) -> int:
        """Serve until the front end asks to shut down. Returns the exit status that it gives."""
        engine, channel = self._engine, self._channel
        while self._shutdown is None:
            self._receive(wait=self._begin_wait())
            step = engine.schedule(gather_expert_load=self._is_expert_load_due())
            if started := [start.request_id for start in step.plan.starts.values()]:
                channel.send(Started(started, time.monotonic()))
            self._send(engine.run(step))
            if self._control:
                self._run_control(self._control)
        engine.stop_workers()
        return self._shutdown.status

    def _begin_wait(self) -> float:
        """Return how long to wait for a message before the next step, and count that as idle."""
        engine = self._engine
        if engine.has_work or self._is_expert_load_due():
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

    def _send(self, step: StepOutput) -> None:
        engine = self._engine
        self._send_update(step.outputs)
        if (load := step.expert_load) is not None:
            self._expert_load_sent, self._has_new_load = time.monotonic(), False
            self._channel.send(ExpertLoad(load, engine.executor.runner.decoder.rows_by_rank(load)))
        self._has_new_load |= bool(step.plan.columns)
        try:
            engine.check_health()
        except Disagreement:
            time.sleep(LAST_OUTPUTS_SECONDS)
            raise

    def _send_update(self, outputs: Outputs) -> None:
        engine = self._engine
        self._channel.send(
            StepUpdate(outputs, engine.scheduler.stats(), engine.executor.timer.seconds)
        )

    def _run_control(self, control: Control) -> None:
        engine, self._control, result = self._engine, None, CommandResult()
        engine.abort_all()
        if control.reset_prefix_cache:
            engine.scheduler.reset_prefix_cache()
        if control.command:
            result = engine.run_command(control.command, self._commands)
        self._send_update(Outputs())
        self._channel.send(ControlDone(result))

    def _is_expert_load_due(self) -> bool:
        """The counts are sent now and then while busy, and once more on becoming idle."""
        engine = self._engine
        is_due = time.monotonic() - self._expert_load_sent > EXPERT_LOAD_SECONDS
        return (
            (is_due or engine.scheduler.idle)
            and self._has_new_load
            and bool(engine.executor.loaded)
        )
