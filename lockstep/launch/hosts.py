"""The hosts' rendezvous for `--nnodes`: they find each other before torchrun starts on any.

torchrun's own rendezvous can only say how many hosts are missing. Here each host keeps a connection
to host 0, which tells it which hosts those are. The hosts may start in any order, and one that
restarts during the wait is simply counted again.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Iterable
from ipaddress import ip_address
from typing import NamedTuple

import msgspec
import structlog

from lockstep.collectives.rank_info import name_numbers
from lockstep.collectives.routes import is_own_address
from lockstep.launch.sockets import all_interfaces, listen
from lockstep.layout import Layout
from lockstep.model.errors import ModelError

log = structlog.get_logger()

RETRY_SECONDS = 0.5
SOCKET_TIMEOUT_SECONDS = 10
LOG_INTERVAL_SECONDS = 30
MAX_LINE_BYTES = 1 << 16


class HostsConfig(msgspec.Struct, frozen=True):
    """The hosts that take part. Each field is filled from the flag of the same name."""

    nnodes: int = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 29500
    max_restarts: int = 0
    min_ranks: int | None = None  # Only host 0's counts.


class Start(NamedTuple):
    """Host 0's holds for all, since another host may itself be new."""

    restarts: int
    layout: Layout


class Gathered(NamedTuple):
    listener: socket.socket | None  # On host 0, for torchrun's store to take over.
    address: str  # The one address of host 0's on which that store and its monitor listen.
    start: Start


class _JoinRequest(msgspec.Struct, frozen=True, tag=True):
    """How a host was started. Every other host sends this to host 0 once it has connected."""

    node_rank: int
    nnodes: int
    ranks: int
    max_restarts: int = 0


class _JoinStatus(msgspec.Struct, frozen=True, tag=True):
    """Host 0's reply, which it repeats until no host is missing."""

    missing: list[int]
    error: str = ""  # Why host 0 refuses this host.
    # Once no host is missing, these are those of `Gathered`.
    start: Start | None = None
    address: str = ""


class _JoinTimer:
    """Logs now and then what the rendezvous is waiting for, and enforces its timeout."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._start_time = self._log_time = time.monotonic()
        self._logged_reason = ""

    def still_waiting(self, reason: str) -> None:
        """Note why the wait goes on. Raises ModelError with that reason after the timeout."""
        now = time.monotonic()
        if now - self._start_time > self._timeout:
            raise ModelError(f"The hosts did not join within {self._timeout:g} s: {reason}.")
        if reason != self._logged_reason or now - self._log_time > LOG_INTERVAL_SECONDS:
            log.info(f"waiting to join: {reason}")
            self._logged_reason, self._log_time = reason, now


def gather_hosts(hosts: HostsConfig, ranks: int, timeout: float, start: Start) -> Gathered:
    """Wait until all hosts are present, at the start and again before each restart of the ranks."""
    request = _JoinRequest(hosts.node_rank, hosts.nnodes, ranks, hosts.max_restarts)
    if hosts.node_rank:
        status = _join(hosts, request, _JoinTimer(timeout))
        return Gathered(None, status.address, status.start or start)
    if hosts.nnodes == 1:
        return Gathered(listen("127.0.0.1", 0), "127.0.0.1", start)
    with listen(_own_address(hosts.master_addr), hosts.master_port, "--master-port") as listener:
        return asyncio.run(_accept_hosts(listener, request, _JoinTimer(timeout), start))


def _own_address(name: str) -> str:
    """Return host 0's address by `name`, or if it cannot tell, the one for every interface.

    It cannot if the name is a Service's, does not resolve yet, or here alone means loopback.
    """
    with contextlib.suppress(OSError, UnicodeError):
        for *_, (address, *_) in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM):
            is_meant = name in (address, "localhost") or not ip_address(address).is_loopback
            if is_meant and is_own_address(str(address)):
                return str(address)
    return all_interfaces()


def _address_reached(connections: Iterable[asyncio.StreamWriter]) -> str:
    """Return the address at which the other hosts have found host 0."""
    found = [ip_address(each.get_extra_info("sockname")[0]) for each in connections]
    plain = [getattr(address, "ipv4_mapped", None) or address for address in found]
    return str(min(plain, key=lambda address: address.is_loopback))


def _describe_missing(missing: list[int]) -> str:
    return f"{name_numbers('host', missing)} {'are' if len(missing) > 1 else 'is'} missing"


def _encode(message: _JoinRequest | _JoinStatus) -> bytes:
    return msgspec.json.encode(message) + b"\n"


async def _accept_hosts(
    listener: socket.socket, ours: _JoinRequest, timer: _JoinTimer, start: Start
) -> Gathered:
    """Run host 0's side: accept the other hosts, and keep telling them which are missing."""
    present: dict[int, asyncio.StreamWriter] = {}

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        errors = (OSError, ValueError, RecursionError, msgspec.MsgspecError, asyncio.CancelledError)
        with contextlib.suppress(*errors), contextlib.closing(writer):
            data = await asyncio.wait_for(reader.readline(), SOCKET_TIMEOUT_SECONDS)
            theirs = msgspec.json.decode(data, type=_JoinRequest)
            if error := _validate_join(ours, theirs):
                log.warning(f"a host was refused: {error}")
                writer.write(_encode(_JoinStatus([], error)))
                return
            # The newer connection wins, because the earlier host may have died without closing.
            if earlier := present.get(theirs.node_rank):
                error = f"Another host has taken --node-rank {theirs.node_rank}."
                earlier.write(_encode(_JoinStatus([], error)))
            present[theirs.node_rank] = writer
            await reader.read(1)  # This returns when the host disconnects.

    def tell(status: _JoinStatus) -> None:
        for writer in present.values():
            if not writer.is_closing():
                writer.write(_encode(status))

    port = listener.getsockname()[1]
    server = await asyncio.start_server(handle, sock=listener)
    while missing := [
        n for n in range(1, ours.nnodes) if n not in present or present[n].is_closing()
    ]:
        tell(_JoinStatus(missing))
        timer.still_waiting(_describe_missing(missing))
        await asyncio.sleep(RETRY_SECONDS)
    # The hosts' next connection is for torchrun's store, so its socket must be there first.
    server.close()
    address = _address_reached(present.values())
    for_store = listen(address, port, "--master-port")
    tell(_JoinStatus([], start=start, address=address))
    return Gathered(for_store, address, start)


def _validate_join(ours: _JoinRequest, theirs: _JoinRequest) -> str | None:
    """Return the reason why a host cannot join, or None if it can."""
    if (theirs.nnodes, theirs.ranks) != (ours.nnodes, ours.ranks):
        return (
            f"Host 0 has --nnodes {ours.nnodes} and --ranks {ours.ranks}, but host "
            f"{theirs.node_rank} has {theirs.nnodes} and {theirs.ranks}. Start all hosts alike."
        )
    if theirs.max_restarts != ours.max_restarts:
        return (
            f"Host 0 has --max-restarts {ours.max_restarts}, but host {theirs.node_rank} has "
            f"{theirs.max_restarts}. Start all hosts alike."
        )
    return None if 0 < theirs.node_rank < ours.nnodes else "Its --node-rank is out of range."


def _join(hosts: HostsConfig, request: _JoinRequest, timer: _JoinTimer) -> _JoinStatus:
    """Run another host's side: connect to host 0, with retries, and wait until none is missing."""
    address = hosts.master_addr, hosts.master_port
    last_status = ""
    while True:
        problem = "it closed the connection"
        try:
            with socket.create_connection(address, SOCKET_TIMEOUT_SECONDS) as connection:
                connection.sendall(_encode(request))
                lines = connection.makefile("rb")
                while data := lines.readline(MAX_LINE_BYTES):
                    status = msgspec.json.decode(data, type=_JoinStatus)
                    if status.error:
                        raise ModelError(status.error)
                    if not status.missing:
                        return status
                    timer.still_waiting(_describe_missing(status.missing))
                    last_status = f", and before that {_describe_missing(status.missing)}"
        except (OSError, UnicodeError, msgspec.MsgspecError) as error:
            problem = str(getattr(error, "strerror", None) or error)
        timer.still_waiting(
            f"host 0 is missing at {address[0]} port {address[1]} ({problem}){last_status}"
        )
        time.sleep(RETRY_SECONDS)
