"""Bounds the HTTP connections: how many there are, and how long one may stay idle."""

import asyncio
import resource
import socket
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_CONNECTIONS = 16_384
OTHER_FILES = 128  # The process's own, and connections that have yet to be counted.
HEADER_TIMEOUT_SECONDS = 10
MAX_HEADER_BYTES = 64 << 10
UNREAD_TIMEOUT_SECONDS = 60
FULL = b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\ncontent-length: 0\r\n\r\n"


def drop_unread_replies(listener: socket.socket) -> None:
    """Have the kernel end a connection whose client has taken no byte of its reply for too long."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_TIMEOUT_SECONDS * 1000)


class Connections:
    """Makes each connection's protocol. When there are too many, an idle one makes room."""

    def __init__(self) -> None:
        max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.limit = min(MAX_CONNECTIONS, max(max_files - OTHER_FILES, 1))
        # Those that are waiting for a request's headers, oldest first, each with its deadline.
        self.idle: dict[_Connection, asyncio.TimerHandle] = {}

    def __call__(self, **arguments: Any) -> asyncio.Protocol:
        return _Connection(self, **arguments)


class _Connection(HttpToolsProtocol):
    def __init__(self, owner: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._owner = owner
        self._header_bytes: int | None = None  # Counted only while headers are arriving.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self._owner.limit:
            flushed = (c for c in self._owner.idle if not c.transport.get_write_buffer_size())
            if (oldest := next(flushed, None)) is None:
                transport.write(FULL)
                transport.close()
                return
            oldest.close()
        self._begin_idle()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are over {MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._end_idle()
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if not (self.pipeline or self.transport.is_closing()):
            self._begin_idle()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_idle()
        super().connection_lost(exc)

    def close(self) -> None:
        self._end_idle()
        self.transport.close()

    def _begin_idle(self) -> None:
        """uvicorn has no deadline before the first request, and any byte lifts its later ones."""
        self._owner.idle[self] = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self.close)

    def _end_idle(self) -> None:
        if deadline := self._owner.idle.pop(self, None):
            deadline.cancel()
