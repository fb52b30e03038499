"""The front end's client of rank 0. It keeps the open requests, which can outlive the ranks."""

import asyncio

import structlog
from msgspec.structs import replace

from lockstep.frontend.errors import ApiError
from lockstep.frontend.open_request import RESUME_MISMATCH, OpenRequest, Outputs, ServedBy
from lockstep.frontend.outbox import MAX_CRASHES, Outbox
from lockstep.frontend.rank_link import RankLink
from lockstep.frontend.request_metrics import RequestMetrics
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
from lockstep.scheduler.queue_load import QueueLoad
from lockstep.scheduler.request import ErrorCode, Failure, Request, RequestOutput
from lockstep.scheduler.waiting_queue import queue_is_full

log = structlog.get_logger()

# A request is aborted if its client falls this many steps behind.
MAX_BACKLOG_STEPS = 1024
# One place of the queue in this many is kept for requests of one choice, so that a few requests of
# many choices cannot shut out everyone else.
SINGLE_CHOICE_SHARE = 16
LOADING = Failure(ErrorCode.UNAVAILABLE, "The model is still loading.")
DRAINING = Failure(ErrorCode.UNAVAILABLE, "The server is draining.")
SHUTTING_DOWN = Failure(ErrorCode.UNAVAILABLE, "The server is shutting down.")
REPEATED_CRASH = Failure(
    ErrorCode.REPEATED_CRASH,
    f"The ranks crashed {MAX_CRASHES} times while this request ran, so it may be the cause.",
)


class RanksLost(ApiError):
    """The ranks went before they had carried out a `Control`."""

    def __init__(self, message: str) -> None:
        super().__init__(message, 503, ErrorCode.UNAVAILABLE.value)


class EngineClient:
    """Submits requests, routes their outputs back, and tracks whether the server takes any."""

    def __init__(self) -> None:
        # The latest that rank 0 has reported.
        self.limits = EngineReady()
        self.stats = SchedulerStats()
        self.phase_seconds: dict[str, float] = {}
        self.expert_load = ExpertLoad()

        self.link = RankLink(self._on_message)
        self.outbox = Outbox()
        self.request_metrics = RequestMetrics()
        self.restarts = self.resumed_requests = 0
        self.record: ModelRecord | None = None  # None until the first ranks have loaded.
        self.served_by = ServedBy()
        self.loaded = asyncio.Queue[EngineReady]()  # It gets one for each start of the ranks.
        self.started = asyncio.Event()
        self.ready = asyncio.Event()  # Unlike `started`, it is clear while the ranks restart.
        self.draining = asyncio.Event()
        self.closed = asyncio.Event()
        self.no_weights: Failure | None = None
        self._has_ranks = False  # Whether those at the other end of the link are still there.
        self._stopping: Failure | None = None
        self._introduction: FrontendReady | None = None
        self._shutdown: Shutdown | None = None
        self._control: asyncio.Future[CommandResult] | None = None
        self._open: dict[str, OpenRequest] = {}
        # The open requests that have not had a slot yet, and what they hold.
        self._queued: dict[str, Request] = {}
        self._queue_load = QueueLoad()

    @property
    def is_holding(self) -> bool:
        """Whether requests wait here, because the ranks are restarting, paused or asleep."""
        return not self.ready.is_set() or self.outbox.is_holding

    @property
    def has_unfinished_requests(self) -> bool:
        """Whether any open request has been to the ranks."""
        return any(request.was_sent for request in self._open.values())

    def check_available(self) -> None:
        """Raise an ApiError with status 503 unless the server takes requests."""
        if failure := self._stopping or self.no_weights or (not self.started.is_set() and LOADING):
            raise ApiError.from_failure(failure)

    def submit(self, requests: list[Request]) -> Outputs:
        """Take requests, and return the one queue that gets all their outputs.

        The choices of one prompt should be neighbours, and share their large fields as the same
        objects. What the queue cannot take is refused here, whole, with an ApiError.
        The caller must abort any request that it does not read to its end.
        """
        # Draining is no reason to refuse here: this request arrived before the drain began.
        if self.closed.is_set() or self.no_weights:
            self.check_available()
        self._check_room(requests)
        queue: Outputs = asyncio.Queue()
        max_backlog = MAX_BACKLOG_STEPS * len(requests)
        opened = [OpenRequest(each, queue, max_backlog, self.is_holding) for each in requests]
        for request, each in zip(requests, opened, strict=True):
            self._open[request.id], self._queued[request.id] = each, request
            self._queue_load.add(request)
        self.request_metrics.on_submit(requests)
        self.outbox.add(opened)
        self.send_due()
        return queue

    def abort(self, request_id: str, answered: bool = False) -> None:
        """Stop a request if it is still open. `answered` means that it has met a stop string."""
        if request_id in self._open:
            if self._forget(request_id, answered):
                self.link.send(Abort(request_id, answered))
            self.send_due()

    def end_all(self, failure: Failure | None) -> None:
        """End the open requests, which no rank is running, with a failure or else as aborted."""
        for request_id, request in list(self._open.items()):
            self._forget(request_id, answered=False)
            reason = None if failure else "abort"
            output = RequestOutput(request_id, [], request.cached_tokens, reason, failure)
            request.queue.put_nowait((output, self.served_by))

    def send_due(self) -> None:
        if self.ready.is_set() and (due := self.outbox.due()):
            self.resumed_requests += sum(bool(request.history) for request in due)
            self.link.send(Submit.pack([each.to_send(self.limits.max_seq_len) for each in due]))

    def serve(self, record: ModelRecord, weight_version: str | None) -> None:
        """Note which model the ranks have from now on."""
        self.record, self.no_weights = record, None
        self.served_by = ServedBy(record.fingerprint(), weight_version)
        for request in self._open.values():
            request.can_repeat = False

    async def control(self, message: Control) -> CommandResult:
        """Have rank 0 carry out a message. Requests must be held meanwhile. Raises `RanksLost`."""
        if not self._has_ranks:
            raise RanksLost("The ranks are restarting. Try again.")
        self._control = asyncio.Future()
        self.link.send(message)
        return await self._control

    def connect(self, address: str) -> None:
        """Connect to ranks that are starting. Any before them have said all that they will."""
        self.link.connect(address)
        self._has_ranks = True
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
        if self.ready.is_set():
            self.link.send(self._shutdown)

    def note_ready(self) -> None:
        """Let requests go to ranks that have loaded, and have been given the right weights."""
        if not self._has_ranks:
            return
        self.started.set()
        self.ready.set()
        self.send_due()
        if self._shutdown:
            self.link.send(self._shutdown)

    def note_restart(self, cause: str) -> None:
        self.restarts, self._has_ranks = self.restarts + 1, False
        self.ready.clear()
        self._fail_control(f"The ranks are restarting: {cause}. Try again.")
        self.stats = replace(self.stats, running=0, waiting=0, kv_usage=0.0, groups=[])

    def drain(self, seconds: float) -> None:
        """Refuse new requests from now on, and fail those that are still open after `seconds`."""
        self._stopping = DRAINING
        self.draining.set()
        asyncio.get_running_loop().call_later(seconds, self.close, SHUTTING_DOWN)

    def close(self, failure: Failure) -> None:
        """End all open requests with `failure`, and refuse any new ones with it."""
        if not self.closed.is_set():
            self._stopping = failure
            self.end_all(failure)
            self._fail_control(failure.message)
            self.draining.set()
            self.closed.set()

    async def wait_until_ready(self) -> bool:
        """Wait for start-up, or a restart, to end. Returns whether the server is still there."""
        waits = [asyncio.create_task(event.wait()) for event in (self.ready, self.closed)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        return not self.closed.is_set()

    def _on_message(self, message: ToFrontend) -> None:
        match message:
            case Started():
                self.request_metrics.on_scheduled(message.request_ids, message.when)
                for request_id in message.request_ids:
                    self._leave_queue(request_id)
                    if request := self._open.get(request_id):
                        request.is_running = True
            case StepUpdate():
                self.stats, self.phase_seconds = message.stats, message.phase_seconds
                for output in message.outputs:
                    self._deliver(output)
            case ExpertLoad():
                self.expert_load = message
            case EngineReady():
                self.limits = message
                self.loaded.put_nowait(message)
            case ControlDone() if self._control and not self._control.done():
                self.outbox.take_back(list(self._open.values()))
                self._control.set_result(message.result)

    def _deliver(self, received: RequestOutput) -> None:
        request_id = received.request_id
        if not ((request := self._open.get(request_id)) and (output := request.take(received))):
            return
        self.request_metrics.on_output(output)
        if output.failure is RESUME_MISMATCH:
            log.error("a resumed request did not repeat its last token", request=request_id)
            self.abort(request_id)
        elif request.queue.qsize() >= request.max_backlog:
            self.abort(request_id)
            message = f"The client fell more than {MAX_BACKLOG_STEPS} steps behind its stream."
            output = RequestOutput(request_id, failure=Failure(ErrorCode.CLIENT_TOO_SLOW, message))
        elif output.finish_reason or output.failure:
            self._forget(request_id, answered=not output.failure)
            self.send_due()
        elif self.outbox.clear_of_suspicion(request):
            self.send_due()
        request.queue.put_nowait((output, self.served_by))

    def _forget(self, request_id: str, answered: bool) -> bool:
        """Close a request. Returns whether the ranks have it."""
        self._leave_queue(request_id)
        self.request_metrics.on_finish(request_id, answered)
        return self.outbox.remove(self._open.pop(request_id))

    def _fail_control(self, message: str) -> None:
        if self._control and not self._control.done():
            self._control.set_exception(RanksLost(message))

    def _check_room(self, requests: list[Request]) -> None:
        capacity = self.limits.max_batch_size + self.limits.max_queue_size
        if len(requests) > capacity:
            raise ApiError(f"{len(requests)} choices are more than the server holds ({capacity}).")
        tokens = sum({id(request.prompt): len(request.prompt) for request in requests}.values())
        max_tokens = self.limits.max_queue_tokens
        if max_tokens and tokens > max_tokens:
            raise ApiError(
                f"These prompts have {tokens} prompt tokens in all, and the queue holds "
                f"{max_tokens}. Send fewer prompts at once."
            )
        if len(requests) > 1 and self._open:
            capacity -= self.limits.max_queue_size // SINGLE_CHOICE_SHARE
        if len(self._open) + len(requests) > capacity:
            raise ApiError.from_failure(queue_is_full(self.limits.max_queue_size))
        if failure := self._queue_load.refusal(requests, max_tokens):
            raise ApiError.from_failure(failure)

    def _leave_queue(self, request_id: str) -> None:
        if request := self._queued.pop(request_id, None):
            self._queue_load.remove(request)
