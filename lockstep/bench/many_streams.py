"""A client for thousands of streams at once, which takes little of the processor itself."""

import asyncio
import json
import time
from typing import NamedTuple
from urllib.parse import urlsplit

from lockstep.bench.client import TIMEOUT_SECONDS, BenchError

EVENT, LAST_EVENT = b"data: ", b"data: [DONE]"
CONNECTING_AT_ONCE = 256  # More would overflow the server's backlog.


class Streamed(NamedTuple):
    chunks: int
    began: float  # When the first request was sent, by the monotonic clock.
    ended: float


class _Stream(asyncio.Protocol):
    def __init__(self) -> None:
        self.reply = bytearray()
        self.closed = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.reply += data

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)


async def stream_all(url: str, route: str, bodies: list[dict[str, object]]) -> Streamed:
    """Open a connection for each body, then send them all, and read the streams to their ends."""
    address, loop = urlsplit(url), asyncio.get_running_loop()
    assert address.hostname and address.port
    connections: list[tuple[asyncio.Transport, _Stream]] = []
    while count := min(len(bodies) - len(connections), CONNECTING_AT_ONCE):
        connections += await asyncio.gather(
            *(loop.create_connection(_Stream, address.hostname, address.port) for _ in range(count))
        )
    began = time.monotonic()
    for (transport, _), body in zip(connections, bodies, strict=True):
        data = json.dumps(body | {"stream": True})
        transport.write(
            f"POST {route} HTTP/1.1\r\nhost: {address.netloc}\r\nconnection: close\r\n"
            f"content-type: application/json\r\ncontent-length: {len(data)}\r\n\r\n{data}".encode()
        )
    async with asyncio.timeout(TIMEOUT_SECONDS):
        await asyncio.gather(*(stream.closed for _, stream in connections))
    ended, replies = time.monotonic(), [stream.reply for _, stream in connections]
    for reply in replies:
        if LAST_EVENT not in reply or b'{"error"' in reply:
            raise BenchError(f"a stream failed: {reply[-300:].decode(errors='replace')}")
    return Streamed(sum(reply.count(EVENT) - 1 for reply in replies), began, ended)
