"""The messages between a monitor and its rank, the other monitors, the launcher and the front end.

Each message is one line of JSON.
"""

import asyncio
import contextlib
import hmac
import time
from collections.abc import AsyncIterator

import msgspec

from lockstep.config import LauncherInfo, MonitorConfig
from lockstep.logs import LogSettings
from lockstep.ranks.tracing.progress import Progress

TICK_SECONDS = 0.25
REGISTER_TIMEOUT_SECONDS = 10
# Others wait this much longer than the step timeout, so that rank 0's monitor, which can name the
# faulty rank, reports first.
GRACE_SECONDS = 0.75
# The front end gets this long to send its last errors to the clients before it is killed.
FRONTEND_FLUSH_SECONDS = 3


class MonitorArgs(msgspec.Struct, frozen=True):
    """The first line that a rank sends to its monitor."""

    rank: int
    world_size: int
    launcher_pid: int | None  # torchrun's process id, or None without torchrun.
    run_id: str  # It is part of the flight records' file names.
    secret: str  # It keys the flight records' hashes, and never enters torchrun's store.
    ticket: str  # It admits each rank's monitor to rank 0's, once.
    step_timeout: float
    is_server: bool
    config: MonitorConfig
    logs: LogSettings
    recorder_fd: int  # The shared memory of the rank's flight recorder.
    signals_fd: int  # A pipe that carries the number of each signal that the rank receives.
    probe_fd: int | None  # The listening socket of --probe-port, for a host's first rank.
    leader_fd: int | None  # The socket on which rank 0's monitor listens for the others.
    frontend_fd: int  # A socket to a front end that rank 0 starts. Only its monitor uses it.
    launcher: LauncherInfo | None  # If Lockstep's own launcher has started the rank.
    staging_folder: str


class LeaderAddress(msgspec.Struct, frozen=True, tag=True):
    """A rank tells its monitor where rank 0's monitor listens."""

    address: str
    port: int
    ticket: str


class Admitted(msgspec.Struct, frozen=True, tag=True):
    """Rank 0's monitor gives another its id and secret, so that their records can be compared."""

    run_id: str
    secret: str


class FrontendStarted(msgspec.Struct, frozen=True, tag=True):
    """Rank 0 tells its monitor that it has started a front end, which the monitor is to end."""

    pid: int


class FrontendExited(msgspec.Struct, frozen=True, tag=True):
    """The launcher tells rank 0's monitor that the front end has gone."""


class ChannelOpened(msgspec.Struct, frozen=True, tag=True):
    """Rank 0 tells the front end, by way of its monitor, where it takes requests."""

    address: str
    socket_folder: str  # The monitor removes this temporary folder when the ranks stop.
    model_folder: str


class Planned(msgspec.Struct, frozen=True, tag=True):
    """Rank 0 tells the launcher, by way of its monitor, what the memory plan allows."""

    max_seq_len: int
    fits_without_a_rank: bool


class Restarting(msgspec.Struct, frozen=True, tag=True):
    """The launcher tells the front end that the ranks have gone, and that new ones will come."""

    cause: str


class Mismatch(msgspec.Struct, frozen=True, tag=True):
    """A rank asks its monitor for a flight record, because the ranks disagreed in this step."""

    step: int


class Register(msgspec.Struct, frozen=True, tag=True):
    """A monitor sends this first, once it has connected to rank 0's monitor or to the launcher."""

    rank: int
    secret: str


class RankHeartbeat(msgspec.Struct, frozen=True, tag=True):
    """What a monitor sees of its own rank. Rank 0's monitor gets one for each rank and tick."""

    progress: Progress
    frozen: bool


class Heartbeat(msgspec.Struct, frozen=True, tag=True):
    """The heartbeat of a monitor, of the launcher, and of the front end."""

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
    final: bool = False  # Whether new ranks would be of no use, although there is a `cause`.


Message = (
    LeaderAddress
    | Admitted
    | FrontendStarted
    | FrontendExited
    | ChannelOpened
    | Planned
    | Restarting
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


async def receive_registration(messages: AsyncIterator[Message], secret: str) -> int | None:
    """Return the rank of a monitor that has connected, or None for a stray connection."""
    first = None
    with contextlib.suppress(TimeoutError):
        first = await asyncio.wait_for(anext(messages, None), REGISTER_TIMEOUT_SECONDS)
    if isinstance(first, Register) and hmac.compare_digest(first.secret.encode(), secret.encode()):
        return first.rank
    return None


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
