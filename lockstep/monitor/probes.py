"""`--probe-port`: liveness and readiness, on every host and for every command."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from http import HTTPStatus

ROUTES = (b"/live", b"/ready")
REQUEST_SECONDS = 5
LONGEST_REQUEST = 8192


async def answer(listener: socket.socket, state: Callable[[], tuple[bool, bool]]) -> None:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
            request = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), REQUEST_SECONDS)
            path = request.partition(b" ")[2].partition(b" ")[0].partition(b"?")[0]
            answers = {True: HTTPStatus.OK, False: HTTPStatus.SERVICE_UNAVAILABLE}
            statuses = {route: answers[good] for route, good in zip(ROUTES, state(), strict=True)}
            status = statuses.get(path, HTTPStatus.NOT_FOUND)
            headers = "content-length: 0\r\nconnection: close\r\n"
            writer.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\n".encode())
        writer.close()

    await asyncio.start_server(serve, sock=listener, limit=LONGEST_REQUEST)
