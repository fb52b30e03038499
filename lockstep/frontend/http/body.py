"""Receives and decodes a request's body, with limits on its size, its depth and its parts."""

import asyncio
import codecs
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
import numpy as np
from starlette.requests import ClientDisconnect, Request

from lockstep.frontend.errors import ApiError
from lockstep.scheduler.request import ErrorCode, Failure

MAX_BODY_BYTES = 4 << 20
MAX_DEPTH = 64
# Arrays, objects, keys and strings. Decoded, each takes some 50 times the bytes of its JSON.
MAX_PARTS = 2**18
BODY_TIMEOUT_SECONDS = 60
# A body of up to the first size is taken while all waiting bodies hold less than the second. So
# large ones can never use up the room for smaller ones.
BUFFER_LIMITS = ((32 << 10, 64 << 20), (1 << 20, 56 << 20), (MAX_BODY_BYTES, 32 << 20))

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


class BodyBuffer:
    """Bounds the memory of all bodies that are arriving, or are waiting to be read."""

    def __init__(self) -> None:
        self._held = 0

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[bytes]:
        """Give the request's body, which counts against the limit until the block ends."""
        declared = int(request.headers.get("content-length", 0))
        self._check_room(declared, declared)
        chunks, size = [], 0
        try:
            try:
                async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                    async for chunk in request.stream():
                        self._check_room(max(declared, size + len(chunk)), len(chunk))
                        chunks.append(chunk)
                        size += len(chunk)
                        self._held += len(chunk)
            except (TimeoutError, ClientDisconnect):
                message = f"The body did not arrive within {BODY_TIMEOUT_SECONDS} s."
                raise ApiError(message, 408) from None
            chunks = [b"".join(chunks)]
            yield chunks[0]
        finally:
            chunks.clear()
            self._held -= size

    def _check_room(self, body_size: int, more: int) -> None:
        check_size(body_size)
        limit = next(limit for largest, limit in BUFFER_LIMITS if body_size <= largest)
        if self._held + more > limit:
            message = f"{limit >> 20} MiB of requests are waiting to be read. Try again shortly."
            raise ApiError.from_failure(Failure(ErrorCode.QUEUE_FULL, message))


def check_size(size: int, what: str = "The body") -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(f"{what} is over the limit of {MAX_BODY_BYTES} bytes.", 413)


def too_deep(what: str) -> ApiError:
    return ApiError(f"{what} is nested too deeply: the limit is {MAX_DEPTH} levels.")


def parse_json_object(data: bytes, what: str = "The body") -> dict[str, Any]:
    """Decode a JSON object, or raise an ApiError whose message calls the data `what`."""
    check_structure(data, what)
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(f"{what} is not a valid JSON object: {error}") from None


def check_structure(data: bytes, what: str) -> None:
    """Refuse JSON that is too deep or has too many parts, without building any of them."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    changes = _DEPTH_CHANGE[brackets[: 2 * MAX_PARTS + MAX_DEPTH]]
    if changes.cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise too_deep(what)
    if (len(brackets) + np.count_nonzero(is_quote)) // 2 > MAX_PARTS:
        raise ApiError(f"{what} has more than {MAX_PARTS} arrays, objects, keys and strings.", 413)
