"""The front end's client of rank 0, which submits requests and routes their outputs back."""

import asyncio
from typing import NamedTuple

import msgspec
import zmq
import zmq.asyncio

from lockstep.frontend.errors import ApiError
from lockstep.frontend.request_metrics import RequestMetrics
from ranks.leader.protocol import (
    Abort,
    EngineReady,
    ExpertLoad,
    StepUpdate,
    Submit,
    ToFrontend,
    ToRank,
)
from scheduler.config import SchedulerStats
from scheduler.queue_load import QueueLoad
from scheduler.request import ErrorCode, Failure, Request, RequestOutput
from scheduler.waiting_queue import queue_is_full

# A request is aborted if its client falls this many steps behind.
MAX_BACKLOG_STEPS = 1024
# One place of the queue in this many is kept for requests of one choice, so that a few requests of
# many choices cannot shut out everyone else.
SINGLE_CHOICE_SHARE = 16
SHUTTING_DOWN = Failure(ErrorCode.UNAVAILABLE, "The server is shutting down.")


class _OpenRequest(NamedTuple):
    queue: asyncio.Queue[RequestOutput]
    max_backlog: int


class EngineClient:
    """Talks to rank 0 over ZeroMQ, and tracks whether the server can take requests."""

    def __init__(self, address: str) -> None:
        # The latest that rank 0 has reported.
        self.limits = EngineReady()
        self.stats = SchedulerStats()
        self.phase_seconds: dict[str, float] = {}
        self.expert_load = ExpertLoad()

        self.request_metrics = RequestMetrics()
        self.ready = asyncio.Event()
        self.draining = asyncio.Event()
        self.closed = asyncio.Event()
        # Why new requests are refused, or None while they are accepted.
        self._unavailable: Failure | None = Failure(
            ErrorCode.UNAVAILABLE, "The model is still loading."
        )
        self._open: dict[str, _OpenRequest] = {}
        # The open requests that have not had a slot yet, and what they hold.
        self._queued: dict[str, Request] = {}
        self._queue_load = QueueLoad()
        self._socket = zmq.asyncio.Context.instance().socket(zmq.PAIR)
        self._socket.set_hwm(0)
        self._socket.connect(address)

    def send(self, message: ToRank) -> None:
        self._socket.send(msgspec.msgpack.encode(message))

    def check_available(self) -> None:
        """Raise an ApiError with status 503 if the server is loading, draining or stopped."""
        if self._unavailable:
            raise ApiError.from_failure(self._unavailable)

    def submit(self, requests: list[Request]) -> asyncio.Queue[RequestOutput]:
        """Send requests to rank 0, and return the one queue that gets all their outputs.

        The choices of one prompt should be neighbours, and share their large fields as the same
        objects. What the queue cannot take is refused here, whole, with an ApiError.
        The caller must abort any request that it does not read to its end.
        """
        # Draining is no reason to refuse here: this request arrived before the drain began.
        if self.closed.is_set():
            self.check_available()
        self._check_room(requests)
        queue: asyncio.Queue[RequestOutput] = asyncio.Queue()
        for request in requests:
            self._open[request.id] = _OpenRequest(queue, MAX_BACKLOG_STEPS * len(requests))
            self._queued[request.id] = request
            self._queue_load.add(request)
        self.request_metrics.on_submit(requests)
        self.send(Submit.pack(requests))
        return queue

    def abort(self, request_id: str, answered: bool = False) -> None:
        """Stop a request if it is still open. `answered` means that it has met a stop string."""
        if self._open.pop(request_id, None):
            self._leave_queue(request_id)
            self.send(Abort(request_id, answered))
            self.request_metrics.on_finish(request_id, answered)

    def drain(self, seconds: float) -> None:
        """Refuse new requests from now on, and fail those that are still open after `seconds`."""
        self._unavailable = Failure(ErrorCode.UNAVAILABLE, "The server is draining.")
        self.draining.set()
        asyncio.get_running_loop().call_later(seconds, self.close, SHUTTING_DOWN)

    def close(self, failure: Failure) -> None:
        """End all open requests with `failure`, and refuse any new ones with it."""
        if self.closed.is_set():
            return
        self._unavailable = failure
        for request_id in list(self._open):
            self._deliver(RequestOutput(request_id, failure=failure))
        self.draining.set()
        self.closed.set()

    async def wait_for_startup(self) -> bool:
        """Wait until start-up has ended, and return whether it succeeded."""
        waits = [asyncio.create_task(event.wait()) for event in (self.ready, self.closed)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        return self.ready.is_set()

    async def receive_loop(self) -> None:
        """Handle rank 0's messages until the client is closed."""
        decoder = msgspec.msgpack.Decoder(ToFrontend)
        while not self.closed.is_set():
            match message := decoder.decode(await self._socket.recv()):
                case StepUpdate():
                    self.stats, self.phase_seconds = message.stats, message.phase_seconds
                    self.request_metrics.on_scheduled(message.started, message.began)
                    for request_id in message.started:
                        self._leave_queue(request_id)
                    for output in message.outputs:
                        self._deliver(output)
                case ExpertLoad():
                    self.expert_load = message
                case EngineReady():
                    self.limits = message
                    if not self.draining.is_set():
                        self._unavailable = None
                    self.ready.set()
            # `recv` does not yield while messages are waiting, which would starve the streams.
            await asyncio.sleep(0)

    def _deliver(self, output: RequestOutput) -> None:
        request_id = output.request_id
        if request_id not in self._open:
            return
        queue, max_backlog = self._open[request_id]
        self.request_metrics.on_output(output)
        if queue.qsize() >= max_backlog:
            self.abort(request_id)
            message = f"The client fell more than {MAX_BACKLOG_STEPS} steps behind its stream."
            output = RequestOutput(request_id, failure=Failure(ErrorCode.CLIENT_TOO_SLOW, message))
        elif output.finish_reason or output.failure:
            del self._open[request_id]
            self._leave_queue(request_id)
            self.request_metrics.on_finish(request_id, answered=not output.failure)
        queue.put_nowait(output)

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
