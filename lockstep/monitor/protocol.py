"""What sentries hear and say: to their rank, to each other, and to the front end."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import msgspec

from lockstep.config import Oversight
from lockstep.logs import LogSettings
from ranks.tracing.progress import Progress

TICK_SECONDS = 0.25


class Orders(msgspec.Struct, frozen=True):
    """A rank's first line to its sentry. The last five are descriptors."""

    rank: int
    world_size: int
    launcher: int | None  # torchrun's process id.
    run: str  # Names the flight records.
    secret: str  # Tells the sentries from strays, and keys the records' hashes.
    step_timeout: float
    serving: bool  # Rather than doing a job.
    oversight: Oversight
    logs: LogSettings
    recorder: int
    signals: int
    probes: int | None
    hub: int | None
    front_end: int


class Meet(msgspec.Struct, frozen=True, tag=True):
    """Where rank 0's sentry is, and its names for this run."""

    address: str
    port: int
    run: str
    secret: str


class FrontEndStarted(msgspec.Struct, frozen=True, tag=True):
    pid: int
    folder: str  # To remove.


class Mismatch(msgspec.Struct, frozen=True, tag=True):
    step: int


class Greeting(msgspec.Struct, frozen=True, tag=True):
    rank: int
    secret: str


class Sighting(msgspec.Struct, frozen=True, tag=True):
    """A sentry's heartbeat, with what it sees of its rank."""

    position: Progress
    frozen: bool


class Beat(msgspec.Struct, frozen=True, tag=True):
    """The heartbeat of the hub, and of the front end."""

    ready: bool


class Signalled(msgspec.Struct, frozen=True, tag=True):
    number: int


class Drain(msgspec.Struct, frozen=True, tag=True):
    """Take no more requests, and give the open ones this long."""

    seconds: float


class Stop(msgspec.Struct, frozen=True, tag=True):
    """Every process is to exit with `status`. With a `cause`, it is a fault."""

    status: int = 1
    cause: str = ""
    culprit: int | None = None
    position: Progress | None = None  # The culprit's.
    symptom: bool = False  # A transport's complaint, for which a better cause may be on its way.


Message = Meet | FrontEndStarted | Mismatch | Greeting | Sighting | Beat | Signalled | Drain | Stop


def fault(rank: int, what: str, position: Progress, detail: str = "") -> Stop:
    cause = f"rank {rank} {what} {position}" + f": {detail}" * bool(detail)
    return Stop(1, cause, rank, position)


def line(message: Message | Orders) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def tell(writer: asyncio.StreamWriter | None, message: Message) -> None:
    if writer and not writer.is_closing():
        writer.write(line(message))


async def heard(reader: asyncio.StreamReader) -> AsyncIterator[Message]:
    """Until the other side goes, or says something that is no message."""
    decoder = msgspec.json.Decoder(Message)
    with contextlib.suppress(OSError, ValueError, RecursionError, msgspec.MsgspecError):
        while data := await reader.readline():
            yield decoder.decode(data)


async def ticks() -> AsyncIterator[float]:
    """The seconds since the last one, without any pause of this process or of its whole host.

    That is no evidence against anyone else.
    """
    while True:
        began = time.monotonic()
        await asyncio.sleep(TICK_SECONDS)
        yield min(time.monotonic() - began, 2 * TICK_SECONDS)
