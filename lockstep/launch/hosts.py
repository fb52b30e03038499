"""`--nnodes`: the hosts find each other, in any order, before torchrun starts on any.

torchrun's own wait can say only how many are missing. Here each host keeps a connection to host 0
and is told who is, so one that restarts meanwhile is simply counted again.
"""

import asyncio
import contextlib
import socket
import time

import msgspec
import structlog

from collectives.rank_info import name_numbers
from lockstep.launch.sockets import everywhere, listen
from model.errors import ModelError

log = structlog.get_logger()

RETRY_SECONDS = 0.5
ANSWER_SECONDS = 10
REMINDER_SECONDS = 30


class Hosts(msgspec.Struct, frozen=True):
    """Each field is the option of the same name."""

    nnodes: int = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 29500


class _Here(msgspec.Struct, frozen=True, tag=True):
    node_rank: int
    nnodes: int
    ranks: int


class _Roll(msgspec.Struct, frozen=True, tag=True):
    missing: list[int]
    refusal: str = ""


class _Wait:
    """Says now and then what is being waited for, and at the deadline gives up with it."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._began = timeout, time.monotonic()
        self._said = ("", self._began)

    def note(self, reason: str) -> None:
        now = time.monotonic()
        if now - self._began > self._timeout:
            raise ModelError(f"The hosts did not join within {self._timeout:g} s: {reason}.")
        if reason != self._said[0] or now - self._said[1] > REMINDER_SECONDS:
            log.info(f"waiting to join: {reason}")
            self._said = reason, now


def gather_hosts(hosts: Hosts, ranks: int, timeout: float) -> socket.socket | None:
    """Returns when all are there. Host 0 gets the port back, for torchrun's store."""
    mine = _Here(hosts.node_rank, hosts.nnodes, ranks)
    if hosts.node_rank:
        _answer(hosts, mine, _Wait(timeout))
        return None
    if hosts.nnodes == 1:
        return listen("127.0.0.1", 0)
    with listen(everywhere(), hosts.master_port, "--master-port") as listener:
        with listener.dup() as calling:
            asyncio.run(_call(calling, mine, _Wait(timeout)))
        return listener.dup()


def _absent(missing: list[int]) -> str:
    return f"{name_numbers('host', missing)} {'are' if missing[1:] else 'is'} missing"


async def _call(listener: socket.socket, mine: _Here, wait: _Wait) -> None:
    present: dict[int, asyncio.StreamWriter] = {}

    async def hear(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        errors = (OSError, ValueError, RecursionError, msgspec.MsgspecError, asyncio.CancelledError)
        with contextlib.suppress(*errors), contextlib.closing(writer):
            data = await asyncio.wait_for(reader.readline(), ANSWER_SECONDS)
            theirs = msgspec.json.decode(data, type=_Here)
            if refusal := _objection(mine, theirs):
                log.warning(f"a host was refused: {refusal}")
                writer.write(msgspec.json.encode(_Roll([], refusal)) + b"\n")
                return
            if earlier := present.get(theirs.node_rank):  # Its host may have died without a word.
                refusal = f"Another host has taken --node-rank {theirs.node_rank}."
                earlier.write(msgspec.json.encode(_Roll([], refusal)) + b"\n")
            present[theirs.node_rank] = writer
            await reader.read(1)

    server = await asyncio.start_server(hear, sock=listener)
    while True:
        missing = [n for n in range(1, mine.nnodes) if n not in present or present[n].is_closing()]
        if not missing:
            server.close()  # First, so that the next connection is left for torchrun.
        for writer in present.values():
            if not writer.is_closing():
                writer.write(msgspec.json.encode(_Roll(missing)) + b"\n")
        if not missing:
            return
        wait.note(_absent(missing))
        await asyncio.sleep(RETRY_SECONDS)


def _objection(mine: _Here, theirs: _Here) -> str:
    if (theirs.nnodes, theirs.ranks) != (mine.nnodes, mine.ranks):
        return (
            f"Host 0 has --nnodes {mine.nnodes} and --ranks {mine.ranks}, but host "
            f"{theirs.node_rank} has {theirs.nnodes} and {theirs.ranks}. Start all hosts alike."
        )
    return "" if 0 < theirs.node_rank < mine.nnodes else "Its --node-rank is out of range."


def _answer(hosts: Hosts, mine: _Here, wait: _Wait) -> None:
    address, absent = (hosts.master_addr, hosts.master_port), ""
    while True:
        problem = "it closed the connection"
        try:
            with socket.create_connection(address, ANSWER_SECONDS) as connection:
                connection.sendall(msgspec.json.encode(mine) + b"\n")
                lines = connection.makefile("rb")
                while data := lines.readline(1 << 16):
                    roll = msgspec.json.decode(data, type=_Roll)
                    if roll.refusal:
                        raise ModelError(roll.refusal)
                    if not roll.missing:
                        return
                    wait.note(_absent(roll.missing))
                    absent = f", and before that {_absent(roll.missing)}"
        except (OSError, UnicodeError, msgspec.MsgspecError) as error:
            problem = str(getattr(error, "strerror", None) or error)
        wait.note(f"host 0 is missing at {address[0]} port {address[1]} ({problem}){absent}")
        time.sleep(RETRY_SECONDS)
