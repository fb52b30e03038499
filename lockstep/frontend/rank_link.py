"""The front end's end of the socket to rank 0. Each start of the ranks has a socket of its own."""

import asyncio
from collections.abc import Callable

import msgspec
import zmq
import zmq.asyncio

from lockstep.ranks.leader.protocol import ToFrontend, ToRank

# Steps that have piled up are taken together, so that each stream sends one chunk for them all.
# After this many the streams get their turn.
MAX_MESSAGES_AT_ONCE = 64


class RankLink:
    def __init__(self, on_message: Callable[[ToFrontend], None]) -> None:
        self._on_message = on_message
        self._socket: zmq.asyncio.Socket | None = None
        self._connected = asyncio.Event()

    def connect(self, address: str) -> None:
        """Use a new socket. Nothing more is heard from the one before."""
        if self._socket:
            self._socket.close(linger=0)
        self._socket = zmq.asyncio.Context.instance().socket(zmq.PAIR)
        self._socket.set_hwm(0)
        self._socket.connect(address)
        self._connected.set()

    def send(self, message: ToRank) -> None:
        if self._socket:
            self._socket.send(msgspec.msgpack.encode(message))

    async def receive_forever(self) -> None:
        decoder = msgspec.msgpack.Decoder(ToFrontend)
        await self._connected.wait()
        while socket := self._socket:
            for _ in range(MAX_MESSAGES_AT_ONCE):
                try:
                    data = await socket.recv()  # It does not yield while messages are waiting.
                except asyncio.CancelledError:
                    task = asyncio.current_task()
                    if not task or task.cancelling():  # Otherwise `connect` has closed the socket.
                        raise
                if socket is not self._socket:
                    break
                self._on_message(decoder.decode(data))
            await asyncio.sleep(0)
