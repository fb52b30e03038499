"""The liveness and readiness probes of `--probe-port`, which a monitor answers on every host."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from http import HTTPStatus

ROUTES = (b"/live", b"/ready")
REQUEST_TIMEOUT_SECONDS = 5
MAX_REQUEST_BYTES = 8192


async def start_server(
    listener: socket.socket, live_and_ready: Callable[[], tuple[bool, bool]]
) -> None:
    """Answer probes in the background. `live_and_ready` says whether each of ROUTES passes."""

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
            request = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), REQUEST_TIMEOUT_SECONDS)
            path = request.partition(b" ")[2].partition(b" ")[0].partition(b"?")[0]
            passes = dict(zip(ROUTES, live_and_ready(), strict=True))
            if path in passes:
                status = HTTPStatus.OK if passes[path] else HTTPStatus.SERVICE_UNAVAILABLE
            else:
                status = HTTPStatus.NOT_FOUND
            headers = "content-length: 0\r\nconnection: close\r\n"
            writer.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\n".encode())
        writer.close()

    await asyncio.start_server(handle, sock=listener, limit=MAX_REQUEST_BYTES)
