"""The front end's view of the ranks: it submits requests, and knows whether they can be served."""

import asyncio

import msgspec
import zmq
import zmq.asyncio

from lockstep.frontend.errors import ApiError
from lockstep.frontend.request_metrics import Timings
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
from scheduler.request import ErrorCode, Failure, Request, RequestOutput

BACKLOG_STEPS = 1024
SHUTTING_DOWN = Failure(ErrorCode.UNAVAILABLE, "The server is shutting down.")


class Engine:
    def __init__(self, address: str) -> None:
        self.counts = SchedulerStats()
        self.seconds: dict[str, float] = {}
        self.load = ExpertLoad()
        self.timings = Timings()
        self.ready = asyncio.Event()
        self.draining = asyncio.Event()
        self.closed = asyncio.Event()
        self.unavailable: Failure | None = Failure(
            ErrorCode.UNAVAILABLE, "The model is still loading."
        )
        self.limits = EngineReady()
        self._open: dict[str, tuple[asyncio.Queue[RequestOutput], int]] = {}
        self._socket = zmq.asyncio.Context.instance().socket(zmq.PAIR)
        self._socket.set_hwm(0)
        self._socket.connect(address)

    def send(self, message: ToRank) -> None:
        self._socket.send(msgspec.msgpack.encode(message))

    def check_available(self) -> None:
        if self.unavailable:
            raise ApiError.of(self.unavailable)

    def submit(self, requests: list[Request]) -> asyncio.Queue[RequestOutput]:
        """One queue gets all their outputs. The caller aborts those that it does not see out."""
        if self.closed.is_set():  # A drain lets a request through that had come in before it.
            self.check_available()
        limits = self.limits
        if len(requests) > (most := limits.max_batch_size + limits.max_queue_size):
            raise ApiError(f"{len(requests)} choices are more than the server holds ({most}).")
        tokens = sum(len(request.prompt) for request in requests)
        if tokens > (most := limits.max_queue_tokens or tokens):
            raise ApiError(
                f"These choices have {tokens} prompt tokens in all, and the queue holds {most}. "
                "Send fewer prompts at once, or lower `n`."
            )
        queue: asyncio.Queue[RequestOutput] = asyncio.Queue()
        for request in requests:
            self._open[request.id] = queue, BACKLOG_STEPS * len(requests)
            self.timings.submitted(request)
        self.send(Submit(requests))
        return queue

    def abort(self, request: str, answered: bool = False) -> None:
        if self._open.pop(request, None):
            self.send(Abort(request, answered))
            self.timings.ended(request, answered)

    def drain(self, seconds: float) -> None:
        """Refuse new requests, and after that long end the open ones."""
        self.unavailable = Failure(ErrorCode.UNAVAILABLE, "The server is draining.")
        self.draining.set()
        asyncio.get_running_loop().call_later(seconds, self.close, SHUTTING_DOWN)

    def close(self, failure: Failure) -> None:
        if self.closed.is_set():
            return
        self.unavailable = failure
        for request in list(self._open):
            self._deliver(RequestOutput(request, failure=failure))
        self.draining.set()
        self.closed.set()

    async def started(self) -> bool:
        """Waits for start-up to end, and says whether it went well."""
        waits = [asyncio.create_task(event.wait()) for event in (self.ready, self.closed)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        return self.ready.is_set()

    async def listen(self) -> None:
        decoder = msgspec.msgpack.Decoder(ToFrontend)
        while not self.closed.is_set():
            match message := decoder.decode(await self._socket.recv()):
                case StepUpdate():
                    self.counts, self.seconds = message.stats, message.phase_seconds
                    self.timings.started(message.started, message.began)
                    for output in message.outputs:
                        self._deliver(output)
                case ExpertLoad():
                    self.load = message
                case EngineReady():
                    self.limits = message
                    self.unavailable = self.unavailable if self.draining.is_set() else None
                    self.ready.set()
            await asyncio.sleep(0)  # A backlog must not keep the clients waiting.

    def _deliver(self, output: RequestOutput) -> None:
        if output.request_id not in self._open:
            return
        queue, most = self._open[output.request_id]
        self.timings.heard(output)
        if queue.qsize() >= most:
            self.abort(output.request_id)
            message = f"The client fell more than {BACKLOG_STEPS} steps behind its stream."
            output = RequestOutput(
                output.request_id, failure=Failure(ErrorCode.CLIENT_TOO_SLOW, message)
            )
        elif output.finish_reason or output.failure:
            del self._open[output.request_id]
            self.timings.ended(output.request_id, not output.failure)
        queue.put_nowait(output)
