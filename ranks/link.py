"""Rank 0's end of the socket to the front end."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable

import msgspec
import zmq

from ranks.messages import Pulse, ToFrontEnd, ToRank

PULSE_SECONDS = 0.25
# A socket's whole path has to fit in about 100 bytes.
LONGEST_PARENT = 70


class FrontEndGone(RuntimeError):
    pass


class Link:
    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        parent = parent if len(parent.encode()) <= LONGEST_PARENT else "/tmp"
        self._folder = tempfile.mkdtemp(prefix="lockstep-", dir=parent)  # Mode 0700.
        self.address = f"ipc://{self._folder}/rank0"
        self.peer_alive: Callable[[], bool] = lambda: True
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
        self._socket.set_hwm(0)
        self._socket.bind(self.address)
        self._decoder = msgspec.msgpack.Decoder(ToRank)
        self._sent = 0.0

    def unlink(self) -> None:
        """Once connected the socket needs no name, and then even SIGKILL leaves nothing behind."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def receive(self, wait: float) -> list[ToRank]:
        """All the messages that are there, after waiting up to `wait` seconds for the first."""
        messages: list[ToRank] = []
        while self._socket.poll(0 if messages else int(wait * 1000)):
            messages.append(self._decoder.decode(self._socket.recv()))
        if not messages and not self.peer_alive():
            raise FrontEndGone("the front end exited")
        return messages

    def send(self, message: ToFrontEnd) -> None:
        self._sent = time.monotonic()
        # With no limit on the queue this fails only without a peer, which `receive` reports.
        with contextlib.suppress(zmq.Again):
            self._socket.send(msgspec.msgpack.encode(message), zmq.NOBLOCK)

    def pulse(self) -> None:
        if time.monotonic() - self._sent > PULSE_SECONDS:
            self.send(Pulse())
