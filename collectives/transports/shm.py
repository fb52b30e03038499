"""A transport for ranks on one host, a thousand times quicker to meet in than sockets.

The memory is a file without a name, which the other ranks open through rank 0's descriptor. So it
is not limited by the size of /dev/shm, and nothing is left behind however the ranks end.
"""

import ctypes
import importlib
import mmap
import os
import time
from pathlib import Path

import msgspec
import psutil
import torch

from collectives.order import LABEL, TAG_BYTES, CollectiveError, Kind, Phase, Tag, check_order
from collectives.transports.base import HostTransport

# Mirrored in _shm.cpp.
HEADER_BYTES = 64
LABEL_BYTES = 64
# Small enough that what one rank has just written is still in cache when another reads it.
CAPACITY = 256 * 1024
AREA = HEADER_BYTES + 2 * (LABEL_BYTES + CAPACITY)


class Unavailable(Exception):
    """The ranks cannot share memory. All of them raise this together."""


class SharedMemory(HostTransport):
    name = "shm"

    def __init__(self, memory: mmap.mmap, rank: int, pids: list[int], timeout: float) -> None:
        self.timeout = timeout
        self._memory = memory
        self._pids = pids
        self._round = 0
        self._native = importlib.import_module("collectives.transports._shm").meet
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._place = (base, CAPACITY, len(pids), rank)

    def all_gather_bytes(self, tag: Tag, message: bytes) -> list[bytes]:
        label = LABEL.pack(*tag, len(message))
        address = ctypes.cast(ctypes.c_char_p(message), ctypes.c_void_p).value or 0
        parts: list[list[bytes]] = [[] for _ in self._pids]
        done, longest = 0, 1
        while done < longest:
            self._meet(tag, label, address + done, _piece(len(message), done), add=False)
            for rank, part in enumerate(parts):
                mailbox = self._mailbox(rank)
                length = LABEL.unpack_from(self._memory, mailbox)[-1]
                data = mailbox + LABEL_BYTES
                part.append(self._memory[data : data + _piece(length, done)])
                longest = max(longest, length)
            done += CAPACITY
        return [b"".join(part) for part in parts]

    def all_reduce(self, tag: Tag, tensor: torch.Tensor) -> None:
        label, address = LABEL.pack(*tag, tag.size), tensor.data_ptr()
        for done in range(0, tag.size, CAPACITY):
            self._meet(tag, label, address + done, min(tag.size - done, CAPACITY), add=True)

    def exited_ranks(self) -> list[int]:
        return [rank for rank, pid in enumerate(self._pids) if not _alive(pid)]

    def _mailbox(self, rank: int) -> int:
        return rank * AREA + HEADER_BYTES + self._round % 2 * (LABEL_BYTES + CAPACITY)

    def _meet(self, tag: Tag, label: bytes, address: int, size: int, add: bool) -> None:
        self._round += 1
        arguments = (*self._place, self._round & 0xFFFFFFFF, label, TAG_BYTES, address, size, add)
        began = time.monotonic()
        while (late := self._native(*arguments)) >= 0:
            if late == len(self._pids):
                mailboxes = map(self._mailbox, range(late))
                check_order([Tag(*LABEL.unpack_from(self._memory, at)[:-1]) for at in mailboxes])
            if not _alive(self._pids[late]):
                raise CollectiveError(f"rank {late} exited before {tag}")
            if time.monotonic() - began > self.timeout:
                raise CollectiveError(f"rank {late} did not reach {tag} within {self.timeout:g} s")


def _piece(length: int, done: int) -> int:
    return max(min(length - done, CAPACITY), 0)


def _alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class _Offer(msgspec.Struct):
    pid: int
    namespace: str = ""  # Process ids mean the same only within one boot and pid namespace.
    descriptor: int = -1
    problem: str = ""


def _offer(rank: int, size: int) -> _Offer:
    offer = _Offer(os.getpid())
    try:
        importlib.import_module("collectives.transports._shm")
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        offer.namespace = boot + os.readlink("/proc/self/ns/pid")
        if rank == 0:
            offer.descriptor = os.memfd_create("lockstep")
            os.posix_fallocate(offer.descriptor, 0, size)
    except ImportError:
        offer.problem = "its extension was not built (it needs Linux and a C++ compiler)"
    except OSError as error:
        offer.problem = str(error)
    return offer


def connect(via: HostTransport, rank: int, world_size: int) -> SharedMemory:
    tag = Tag(0, Phase.START, Kind.EXCHANGE, 0)
    mine = _offer(rank, world_size * AREA)
    try:
        messages = via.all_gather_bytes(tag, msgspec.msgpack.encode(mine))
        offers = [msgspec.msgpack.decode(message, type=_Offer) for message in messages]
        if problems := [offer.problem for offer in offers if offer.problem]:
            raise Unavailable(problems[0])
        if len({offer.namespace for offer in offers}) > 1:
            raise Unavailable("the ranks are not all on one host")
        problem = ""
        try:
            with open(f"/proc/{offers[0].pid}/fd/{offers[0].descriptor}", "r+b") as file:
                memory = mmap.mmap(file.fileno(), world_size * AREA)
        except OSError as error:
            problem = str(error)
        if refusals := [
            message for message in via.all_gather_bytes(tag, problem.encode()) if message
        ]:
            raise Unavailable(refusals[0].decode())
    finally:
        if mine.descriptor >= 0:
            os.close(mine.descriptor)
    return SharedMemory(memory, rank, [offer.pid for offer in offers], via.timeout)
