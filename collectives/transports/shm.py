"""A transport for ranks on one host, over shared memory. Its latency is far below a socket's.

The memory is a file without a name, which the other ranks open through rank 0's descriptor. So it
is not limited by the size of /dev/shm, and nothing is left behind however the ranks end.
"""

import ctypes
import importlib
import mmap
import os
import struct
import time
from pathlib import Path

import msgspec
import psutil
import torch

from lockstep.collectives.order import (
    LABEL,
    TAG_BYTES,
    CollectiveError,
    Kind,
    Phase,
    Tag,
    check_order,
)
from lockstep.collectives.transports.base import HostTransport

# Each rank's area is a header and two mailboxes. _shm.cpp has the same layout.
HEADER_BYTES = 64
LABEL_BYTES = 64
SENT_WORDS = struct.Struct("<8xQ")  # In the header.
# Small enough that what one rank has just written is still in cache when another reads it.
CAPACITY = 256 * 1024
AREA_BYTES = HEADER_BYTES + 2 * (LABEL_BYTES + CAPACITY)


class Unavailable(Exception):
    """The ranks cannot share memory. All of them raise this together."""


class SharedMemory(HostTransport):
    name = "shm"

    def __init__(self, memory: mmap.mmap, rank: int, pids: list[int], timeout: float) -> None:
        self.timeout = timeout
        self._memory = memory
        self._pids = pids
        self._own_area = rank * AREA_BYTES
        self._round = 0
        self._native_round = importlib.import_module(
            "lockstep.collectives.transports._shm"
        ).run_round
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._segment = (base, CAPACITY, len(pids), rank)

    @property
    def sent_words(self) -> int:
        """They are read back from this rank's mailbox, after each sum."""
        return int(SENT_WORDS.unpack_from(self._memory, self._own_area)[0])

    def all_gather_bytes(self, tag: Tag, message: bytes) -> list[bytes]:
        label = LABEL.pack(*tag, len(message))
        address = ctypes.cast(ctypes.c_char_p(message), ctypes.c_void_p).value or 0
        parts: list[list[bytes]] = [[] for _ in self._pids]
        done, longest = 0, 1
        while done < longest:
            self._run_round(tag, label, address + done, _chunk_bytes(len(message), done), add=False)
            for rank, part in enumerate(parts):
                mailbox = self._mailbox(rank)
                length = LABEL.unpack_from(self._memory, mailbox)[-1]
                data = mailbox + LABEL_BYTES
                part.append(self._memory[data : data + _chunk_bytes(length, done)])
                longest = max(longest, length)
            done += CAPACITY
        return [b"".join(part) for part in parts]

    def all_reduce(self, tag: Tag, tensor: torch.Tensor) -> None:
        label, address = LABEL.pack(*tag, tag.size), tensor.data_ptr()
        for done in range(0, tag.size, CAPACITY):
            self._run_round(tag, label, address + done, min(tag.size - done, CAPACITY), add=True)

    def all_gather(self, tag: Tag, tensor: torch.Tensor) -> torch.Tensor:
        stacked, size = tensor.new_empty(len(self._pids), *tensor.shape), tensor.nbytes
        self._gather(tag, tensor.data_ptr(), size, stacked, range(len(self._pids)), 0)
        return stacked

    def all_gather_in_place(self, tag: Tag, stacked: torch.Tensor, rank: int, among: range) -> None:
        size = tag.size // len(among)
        self._gather(tag, stacked.data_ptr() + (rank - among.start) * size, size, stacked, among, 0)

    def all_to_all(
        self, tag: Tag, rows: torch.Tensor, counts: list[int], rank: int
    ) -> torch.Tensor:
        received = rows.new_empty(len(counts), counts[rank], rows.shape[1])
        first = sum(counts[:rank]) * rows.shape[1] * rows.itemsize
        self._gather(tag, rows.data_ptr(), rows.nbytes, received, range(len(counts)), first)
        return received

    def _gather(
        self, tag: Tag, address: int, size: int, stacked: torch.Tensor, among: range, first: int
    ) -> None:
        """Post `size` bytes, and fill `stacked` with those ranks' bytes from `first` on."""
        label, part, to = LABEL.pack(*tag, size), stacked.nbytes // len(among), stacked.data_ptr()
        for done in range(0, size, CAPACITY):
            self._run_round(tag, label, address + done, min(size - done, CAPACITY), add=False)
            start, end = max(first, done), min(first + part, done + CAPACITY)
            for place, rank in enumerate(among if start < end else ()):
                source = self._segment[0] + self._mailbox(rank) + LABEL_BYTES + start - done
                ctypes.memmove(to + place * part + start - first, source, end - start)

    def exited_ranks(self) -> list[int]:
        return [rank for rank, pid in enumerate(self._pids) if not _alive(pid)]

    def _mailbox(self, rank: int) -> int:
        return rank * AREA_BYTES + HEADER_BYTES + self._round % 2 * (LABEL_BYTES + CAPACITY)

    def _run_round(self, tag: Tag, label: bytes, address: int, size: int, add: bool) -> None:
        """Post up to CAPACITY bytes and wait for all ranks. With `add`, sum theirs into ours."""
        self._round += 1
        arguments = (*self._segment, self._round & 0xFFFFFFFF, label, TAG_BYTES, address, size, add)
        began = time.monotonic()
        while (late := self._native_round(*arguments)) >= 0:
            if late == len(self._pids):  # No rank is late, but the tags differ.
                mailboxes = map(self._mailbox, range(late))
                check_order([Tag(*LABEL.unpack_from(self._memory, at)[:-1]) for at in mailboxes])
            if not _alive(self._pids[late]):
                raise CollectiveError(f"rank {late} exited before {tag}")
            if time.monotonic() - began > self.timeout:
                raise CollectiveError(f"rank {late} did not reach {tag} within {self.timeout:g} s")


def _chunk_bytes(length: int, done: int) -> int:
    return max(min(length - done, CAPACITY), 0)


def _alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class _Offer(msgspec.Struct):
    """What a rank tells the others in order to connect. Rank 0's has the memory's descriptor."""

    pid: int
    namespace: str = ""  # Process ids mean the same only within one boot and pid namespace.
    descriptor: int = -1
    error: str = ""


def _offer(rank: int, size: int) -> _Offer:
    offer = _Offer(os.getpid())
    try:
        importlib.import_module("lockstep.collectives.transports._shm")
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        offer.namespace = boot + os.readlink("/proc/self/ns/pid")
        if rank == 0:
            offer.descriptor = os.memfd_create("lockstep")
            os.posix_fallocate(offer.descriptor, 0, size)
    except ImportError:
        offer.error = "its extension was not built (it needs Linux and a C++ compiler)"
    except OSError as error:
        offer.error = str(error)
    return offer


def connect(via: HostTransport, rank: int, world_size: int) -> SharedMemory:
    """Set up shared memory over `via`. Raises `Unavailable` on all ranks or none."""
    tag = Tag(0, Phase.START, Kind.EXCHANGE, 0)
    mine = _offer(rank, world_size * AREA_BYTES)
    try:
        messages = via.all_gather_bytes(tag, msgspec.msgpack.encode(mine))
        offers = [msgspec.msgpack.decode(message, type=_Offer) for message in messages]
        if errors := [offer.error for offer in offers if offer.error]:
            raise Unavailable(errors[0])
        if len({offer.namespace for offer in offers}) > 1:
            raise Unavailable("the ranks are not all on one host")
        my_error = ""
        try:
            with open(f"/proc/{offers[0].pid}/fd/{offers[0].descriptor}", "r+b") as file:
                memory = mmap.mmap(file.fileno(), world_size * AREA_BYTES)
        except OSError as error:
            my_error = str(error)
        for message in via.all_gather_bytes(tag, my_error.encode()):
            if message:
                raise Unavailable(message.decode())
    finally:
        if mine.descriptor >= 0:
            os.close(mine.descriptor)
    return SharedMemory(memory, rank, [offer.pid for offer in offers], via.timeout)
