"""The front end's client of rank 0. It keeps the open requests, which can outlive the ranks."""

import asyncio
from itertools import groupby
from operator import attrgetter

import structlog
from msgspec.structs import replace

from lockstep.frontend.errors import ApiError
from lockstep.frontend.open_request import RESUME_MISMATCH, OpenRequest
from lockstep.frontend.outbox import MAX_CRASHES, Outbox
from lockstep.frontend.queue_room import SHED, QueueRoom
from lockstep.frontend.rank_link import RankLink
from lockstep.frontend.receipts.receipt import Origin
from lockstep.frontend.request_metrics import RequestMetrics
from lockstep.frontend.state import SHUTTING_DOWN, Gate, Ranks, ServerState
from lockstep.frontend.submission import ServedBy, Submission
from lockstep.ranks.leader.protocol import (
    Abort,
    Control,
    ControlDone,
    EngineReady,
    ExpertLoad,
    FrontendReady,
    Shutdown,
    Started,
    StepUpdate,
    Submit,
    ToFrontend,
)
from lockstep.ranks.model_record import ModelRecord
from lockstep.scheduler.commands import CommandResult
from lockstep.scheduler.config import SchedulerStats
from lockstep.scheduler.request import ErrorCode, Failure, RequestOutput

log = structlog.get_logger()

# A request is aborted if its client falls this many steps behind.
MAX_BACKLOG_STEPS = 1024
REPEATED_CRASH = Failure(
    ErrorCode.REPEATED_CRASH,
    f"The ranks crashed {MAX_CRASHES} times while this request ran, so it may be the cause.",
)


class RanksLost(ApiError):
    """The ranks went before they had carried out a `Control`."""

    def __init__(self, message: str) -> None:
        super().__init__(message, 503, ErrorCode.UNAVAILABLE.value)


class EngineClient:
    """Submits requests, routes their outputs back, and tells `state` what becomes of the ranks."""

    def __init__(self) -> None:
        # The latest that rank 0 has reported.
        self.limits = EngineReady()
        self.stats = SchedulerStats()
        self.phase_seconds: dict[str, float] = {}
        self.expert_load = ExpertLoad()

        self.state = ServerState()
        self.link = RankLink(self._on_message)
        self.outbox = Outbox()
        self.request_metrics = RequestMetrics()
        self.resumed_requests = self.first_world_size = 0
        self.record: ModelRecord | None = None  # None until the first ranks have loaded.
        self.served_by = ServedBy()
        self.loaded = asyncio.Queue[EngineReady]()  # It gets one for each start of the ranks.
        self._introduction: FrontendReady | None = None
        self._shutdown: Shutdown | None = None
        self._control: asyncio.Future[CommandResult] | None = None
        self._open: dict[str, OpenRequest] = {}
        self._room = QueueRoom()

    @property
    def is_holding(self) -> bool:
        """Whether requests wait here, because the ranks are restarting, paused or asleep."""
        return self.state.gate is not Gate.OPEN or self.outbox.num_unsent > 0

    @property
    def has_unfinished_requests(self) -> bool:
        """Whether any open request has been to the ranks."""
        return any(request.was_sent for request in self._open.values())

    def submit(self, submission: Submission) -> None:
        """Take a request, whose outputs are then put into it.

        What the queue cannot take is refused here, whole, with an ApiError. The caller must abort
        any choice that it does not read to its end.
        """
        # Draining is no reason to refuse here: this request arrived before the drain began.
        if self.state.is_closed or self.state.no_weights:
            self.state.check_available()
        for shed in self._room.to_shed(submission, self.limits, self.stats.preempted_tokens):
            for request in shed.requests:
                self._close(request.id, answered=False)
            shed.put(RequestOutput(shed.requests[0].id, failure=SHED), self.served_by)
        opened = [
            OpenRequest(request, submission, index // submission.n, self.is_holding)
            for index, request in enumerate(submission.requests)
        ]
        self._open |= {each.request.id: each for each in opened}
        self._room.add(submission)
        self.request_metrics.on_submit(submission)
        self.outbox.add(opened)
        self.send_due()

    def abort(self, request_id: str, answered: bool = False) -> None:
        """Stop a choice if it is still open. `answered` means that it has met a stop string."""
        self._close(request_id, answered)
        self.send_due()

    def end_all(self, failure: Failure | None) -> None:
        """End the open requests, which no rank is running, with a failure or else as aborted."""
        for request_id, request in list(self._open.items()):
            self._forget(request_id, answered=False)
            reason = None if failure else "abort"
            output = RequestOutput(request_id, [], request.cached_tokens, reason, failure)
            request.submission.put(output, self.served_by)

    def send_due(self) -> None:
        for _, neighbours in groupby(self.outbox.due(self.state.gate), attrgetter("submission")):
            choices = list(neighbours)
            self.resumed_requests += sum(bool(each.history) for each in choices)
            requests = [each.to_send(self.limits.max_seq_len) for each in choices]
            self.link.send(Submit.pack(requests, [each.prompt_index for each in choices]))

    def serve(self, record: ModelRecord, weight_version: str | None) -> None:
        """Note which model the ranks have from now on."""
        self.record = record
        self.served_by = ServedBy(record.fingerprint(), weight_version, Origin.of(record))
        self.state.set_no_weights(None)
        for request in self._open.values():
            request.can_repeat = False

    def name_weights(self, weight_version: str) -> None:
        self.served_by = self.served_by._replace(weight_version=weight_version)

    async def control(self, message: Control) -> CommandResult:
        """Have rank 0 carry out a message. Requests must be held meanwhile. Raises `RanksLost`."""
        if self.state.ranks is Ranks.ABSENT:
            raise RanksLost("The ranks are restarting. Try again.")
        self._control = asyncio.Future()
        self.link.send(message)
        return await self._control

    def connect(self, address: str) -> None:
        """Connect to ranks that are starting. Any before them have said all that they will."""
        self.link.connect(address)
        self.state.ranks_connected()
        for request in self.outbox.count_crash(list(self._open.values())):
            log.error("a request was running in repeated crashes", request=request.request.id)
            self._deliver(RequestOutput(request.request.id, failure=REPEATED_CRASH))
        if self._introduction:
            self.link.send(replace(self._introduction, stats=self.stats, record=self.record))

    def introduce(self, message: FrontendReady) -> None:
        """Send the first message to these ranks, and to all later ones."""
        self._introduction = message
        self.link.send(message)

    def shut_down(self, status: int) -> None:
        self._shutdown = Shutdown(status)
        if self.state.is_ready:
            self.link.send(self._shutdown)

    def note_ready(self) -> None:
        """Let requests go to ranks that have loaded, and have been given the right weights."""
        self.state.ranks_ready()
        self.send_due()
        if self._shutdown and self.state.is_ready:
            self.link.send(self._shutdown)

    def note_restart(self, cause: str) -> None:
        self.state.ranks_lost()
        self._fail_control(f"The ranks are restarting: {cause}. Try again.")
        self.stats = self.stats.without_gauges()

    def drain(self, seconds: float) -> None:
        """Refuse new requests from now on, and fail those that are still open after `seconds`."""
        self.state.drain()
        asyncio.get_running_loop().call_later(seconds, self.close, SHUTTING_DOWN)

    def close(self, failure: Failure) -> None:
        """End all open requests with `failure`, and refuse any new ones with it."""
        if not self.state.is_closed:
            self.state.close(failure)
            self.end_all(failure)
            self._fail_control(failure.message)

    def _on_message(self, message: ToFrontend) -> None:
        match message:
            case Started():
                self.request_metrics.on_scheduled(message.request_ids, message.when)
                for request_id in message.request_ids:
                    if request := self._open.get(request_id):
                        if not request.has_started:
                            self._room.note_start(request.submission)
                        request.has_started = request.is_running = True
            case StepUpdate():
                self.stats, self.phase_seconds = message.stats, message.phase_seconds
                for output in message.outputs:
                    self._deliver(output)
            case ExpertLoad():
                self.expert_load = message
            case EngineReady():
                self.limits = message
                self.first_world_size = self.first_world_size or message.world_size
                self.loaded.put_nowait(message)
            case ControlDone() if self._control and not self._control.done():
                self.outbox.take_back(list(self._open.values()))
                self._control.set_result(message.result)

    def _deliver(self, received: RequestOutput) -> None:
        request_id = received.request_id
        if not ((request := self._open.get(request_id)) and (output := request.take(received))):
            return
        submission = request.submission
        self.request_metrics.on_output(output)
        if output.failure is RESUME_MISMATCH:
            log.error("a resumed request did not repeat its last token", request=request_id)
            self.abort(request_id)
        elif submission.backlog >= MAX_BACKLOG_STEPS * len(submission.requests):
            self.abort(request_id)
            message = f"The client fell more than {MAX_BACKLOG_STEPS} steps behind its stream."
            output = RequestOutput(request_id, failure=Failure(ErrorCode.CLIENT_TOO_SLOW, message))
        elif output.finish_reason or output.failure:
            self._forget(request_id, answered=not output.failure)
            self.send_due()
        elif self.outbox.clear_of_suspicion(request):
            self.send_due()
        submission.put(output, self.served_by)

    def _close(self, request_id: str, answered: bool) -> None:
        if request_id in self._open and self._forget(request_id, answered):
            self.link.send(Abort(request_id, answered))

    def _forget(self, request_id: str, answered: bool) -> bool:
        """Close a request. Returns whether the ranks have it."""
        request = self._open.pop(request_id)
        self._room.note_end(request.submission, request.has_started)
        self.request_metrics.on_finish(request_id, answered)
        return self.outbox.remove(request)

    def _fail_control(self, message: str) -> None:
        if self._control and not self._control.done():
            self._control.set_exception(RanksLost(message))
