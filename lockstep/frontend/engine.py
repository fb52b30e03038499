"""The front end's view of the ranks: it submits requests, and knows whether they can be served."""

import asyncio

import msgspec
import structlog
import zmq
import zmq.asyncio

from lockstep.frontend.errors import ApiError
from ranks.messages import Abort, Closing, Ready, Submit, ToFrontEnd, ToRank, Update
from scheduler.limits import Counts
from scheduler.request import Code, Failure, Output, Request

log = structlog.get_logger()

BACKLOG_STEPS = 1024
TICK_SECONDS = 0.5
# Rank 0 can say which rank is late, so it gets the first chance to.
GRACE_SECONDS = 1.0


class Engine:
    def __init__(self, address: str, step_timeout: float) -> None:
        self.counts = Counts()
        self.ready = asyncio.Event()
        self.closed = asyncio.Event()
        self.unavailable: Failure | None = Failure(Code.UNAVAILABLE, "The model is still loading.")
        self.limits = Ready()
        self.rank0_frozen = False
        self._patience = step_timeout + GRACE_SECONDS
        self._open: dict[str, tuple[asyncio.Queue[Output], int]] = {}
        self._socket = zmq.asyncio.Context.instance().socket(zmq.PAIR)
        self._socket.set_hwm(0)
        self._socket.connect(address)
        self._heard = False

    def send(self, message: ToRank) -> None:
        self._socket.send(msgspec.msgpack.encode(message))

    def check_available(self) -> None:
        if self.unavailable:
            raise ApiError.of(self.unavailable)

    def submit(self, requests: list[Request]) -> asyncio.Queue[Output]:
        """One queue gets all their outputs. The caller aborts those that it does not see out."""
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
        queue: asyncio.Queue[Output] = asyncio.Queue()
        for request in requests:
            self._open[request.id] = queue, BACKLOG_STEPS * len(requests)
        self.send(Submit(requests))
        return queue

    def abort(self, request: str, answered: bool = False) -> None:
        if self._open.pop(request, None):
            self.send(Abort(request, answered))

    def close(self, failure: Failure) -> None:
        if self.closed.is_set():
            return
        self.unavailable = failure
        for request in list(self._open):
            self._deliver(Output(request, failure=failure))
        self.closed.set()

    async def started(self) -> bool:
        """Waits for start-up to end, and says whether it went well."""
        waits = [asyncio.create_task(event.wait()) for event in (self.ready, self.closed)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        return self.ready.is_set()

    async def listen(self) -> None:
        decoder = msgspec.msgpack.Decoder(ToFrontEnd)
        while not self.closed.is_set():
            message = decoder.decode(await self._socket.recv())
            self._heard = True
            match message:
                case Update():
                    self.counts = message.counts
                    for output in message.outputs:
                        self._deliver(output)
                    if message.draining:
                        self.unavailable = Failure(Code.UNAVAILABLE, "The server is draining.")
                case Ready():
                    self.limits, self.unavailable = message, None
                    self.ready.set()
                case Closing():
                    self.close(message.failure)
            await asyncio.sleep(0)  # A backlog must not keep the clients waiting.

    async def watch(self) -> None:
        """Counts ticks, not the clock: a pause of this process is no evidence against rank 0."""
        await self.ready.wait()
        silence = 0.0
        while silence < self._patience:
            await asyncio.sleep(TICK_SECONDS)
            silence = 0.0 if self._heard else silence + TICK_SECONDS
            self._heard = False
        problem = f"rank 0 has made no progress for {silence:g} s"
        log.critical(f"stopping: {problem}")
        self.rank0_frozen = True
        self.close(Failure(Code.UNAVAILABLE, f"The server has stopped: {problem}."))

    def _deliver(self, output: Output) -> None:
        if output.request not in self._open:
            return
        queue, most = self._open[output.request]
        if queue.qsize() >= most:
            self.abort(output.request)
            message = f"The client fell more than {BACKLOG_STEPS} steps behind its stream."
            output = Output(output.request, failure=Failure(Code.CLIENT_TOO_SLOW, message))
        elif output.finish or output.failure:
            del self._open[output.request]
        queue.put_nowait(output)
