"""Rank 0's end of the socket to the front end."""

import contextlib
import shutil
import tempfile
import time

import msgspec
import zmq

from lockstep.model.errors import ModelError
from lockstep.ranks.leader.protocol import FrontendReady, ToFrontend, ToRank

# The whole path of a Unix socket has to fit in about 100 bytes.
MAX_PARENT_BYTES = 70
READY_TIMEOUT_SECONDS = 300


class FrontendChannel:
    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        parent = parent if len(parent.encode()) <= MAX_PARENT_BYTES else "/tmp"
        self.folder = tempfile.mkdtemp(prefix="lockstep-", dir=parent)  # Mode 0700.
        self.address = f"ipc://{self.folder}/rank0"
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
        self._socket.set_hwm(0)
        self._socket.bind(self.address)
        self._decoder = msgspec.msgpack.Decoder(ToRank)

    def unlink(self) -> None:
        """Remove the socket's file once connected, so that even SIGKILL leaves nothing behind."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def wait_for_frontend(self) -> FrontendReady:
        """Return the front end's first message. Raises ModelError if it could not start."""
        deadline = time.monotonic() + READY_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            messages = self.receive(wait=1)
            if messages and isinstance(ready := messages[0], FrontendReady):
                self.unlink()
                if ready.error:
                    raise ModelError(ready.error)
                return ready
        raise ModelError("The front end did not start.")

    def receive(self, wait: float) -> list[ToRank]:
        """Return all messages that have arrived, waiting up to `wait` seconds for the first."""
        messages: list[ToRank] = []
        while self._socket.poll(0 if messages else int(wait * 1000)):
            messages.append(self._decoder.decode(self._socket.recv()))
        return messages

    def send(self, message: ToFrontend) -> None:
        # The queue has no limit, so this fails only without a front end. The monitor reports that.
        with contextlib.suppress(zmq.Again):
            self._socket.send(msgspec.msgpack.encode(message), zmq.NOBLOCK)
