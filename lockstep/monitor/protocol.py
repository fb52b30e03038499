"""The messages between a monitor and its rank, the other monitors and the front end.

Each message is one line of JSON.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import msgspec

from lockstep.config import MonitorConfig
from lockstep.logs import LogSettings
from ranks.tracing.progress import Progress

TICK_SECONDS = 0.25


class MonitorArgs(msgspec.Struct, frozen=True):
    """The first line that a rank sends to its monitor."""

    rank: int
    world_size: int
    launcher_pid: int | None  # torchrun's process id, or None without torchrun.
    run_id: str  # It is part of the flight records' file names.
    # The secret authenticates the monitors to each other, and keys the flight records' hashes.
    secret: str
    step_timeout: float
    is_server: bool  # True for `lockstep serve`, and false for `lockstep generate`.
    config: MonitorConfig
    logs: LogSettings
    recorder_fd: int  # The shared memory of the rank's flight recorder.
    signals_fd: int  # A pipe that carries the number of each signal that the rank receives.
    probe_fd: int | None  # The listening socket of --probe-port, for a host's first rank.
    leader_fd: int | None  # The socket on which rank 0's monitor listens for the others.
    frontend_fd: int  # A socket to the front end. Only rank 0's monitor uses it.


class LeaderAddress(msgspec.Struct, frozen=True, tag=True):
    """A rank tells its monitor where rank 0's monitor listens, and the run's id and secret."""

    address: str
    port: int
    run_id: str
    secret: str


class FrontendStarted(msgspec.Struct, frozen=True, tag=True):
    """Rank 0 tells its monitor that there is a front-end process to watch."""

    pid: int
    socket_folder: str  # The monitor removes this temporary folder when the server stops.


class Mismatch(msgspec.Struct, frozen=True, tag=True):
    """A rank asks its monitor for a flight record, because the ranks disagreed in this step."""

    step: int


class Register(msgspec.Struct, frozen=True, tag=True):
    """A worker's monitor sends this first, once it has connected to rank 0's monitor."""

    rank: int
    secret: str


class RankHeartbeat(msgspec.Struct, frozen=True, tag=True):
    """What a monitor sees of its own rank. Rank 0's monitor gets one for each rank and tick."""

    progress: Progress
    frozen: bool


class Heartbeat(msgspec.Struct, frozen=True, tag=True):
    """The heartbeat of rank 0's monitor, and of the front end."""

    ready: bool  # Whether the server takes requests.


class SignalReceived(msgspec.Struct, frozen=True, tag=True):
    """One of the server's processes has received SIGINT or SIGTERM."""

    signum: int


class Drain(msgspec.Struct, frozen=True, tag=True):
    """The front end is to refuse new requests, and give the open ones this long to finish."""

    seconds: float


class Stop(msgspec.Struct, frozen=True, tag=True):
    """Every process is to exit with `status`. If there is a `cause`, the stop is a fault."""

    status: int = 1
    cause: str = ""
    faulty_rank: int | None = None
    progress: Progress | None = None  # How far the faulty rank had come.
    # A transport's error usually follows from a fault elsewhere, whose report may be on its way.
    secondary: bool = False


Message = (
    LeaderAddress
    | FrontendStarted
    | Mismatch
    | Register
    | RankHeartbeat
    | Heartbeat
    | SignalReceived
    | Drain
    | Stop
)


def rank_fault(rank: int, what: str, progress: Progress, detail: str = "") -> Stop:
    """Return a `Stop` that blames a rank, as in "rank 1 froze in verify of step 7: detail"."""
    cause = f"rank {rank} {what} {progress}"
    if detail:
        cause += f": {detail}"
    return Stop(1, cause, faulty_rank=rank, progress=progress)


def encode_line(message: Message | MonitorArgs) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def send(writer: asyncio.StreamWriter | None, message: Message) -> None:
    """Send a message without waiting. It is dropped if the connection is not open."""
    if writer and not writer.is_closing():
        writer.write(encode_line(message))


async def receive(reader: asyncio.StreamReader) -> AsyncIterator[Message]:
    """Yield messages until the peer disconnects, or sends something that is not a message."""
    decoder = msgspec.json.Decoder(Message)
    with contextlib.suppress(OSError, ValueError, RecursionError, msgspec.MsgspecError):
        while data := await reader.readline():
            yield decoder.decode(data)


async def ticks() -> AsyncIterator[float]:
    """Yield at a regular interval, each time with the seconds since the last tick.

    A pause of this process or of its whole host must not count towards the timeout of another
    process. So one late tick counts as no time. Further late ones count up to a cap, so that
    timeouts still pass on a host that is only slow.
    """
    was_late = False
    while True:
        start = time.monotonic()
        await asyncio.sleep(TICK_SECONDS)
        seconds = time.monotonic() - start
        is_late = seconds > 2 * TICK_SECONDS
        yield 0.0 if is_late and not was_late else min(seconds, 2 * TICK_SECONDS)
        was_late = is_late
