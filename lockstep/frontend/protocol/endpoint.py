"""The interface of a protocol: it parses requests, streams replies, and words its errors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from lockstep.frontend.errors import ApiError
from lockstep.frontend.generation import Generation
from lockstep.frontend.protocol.events import Delta
from lockstep.frontend.protocol.options import GenerationOptions, Json, Parameters
from lockstep.frontend.protocol.request import GenerationRequest

Body = TypeVar("Body", bound=Parameters)


class Reply(ABC):
    """Words one generation as a stream of JSON chunks. A whole reply is the fold of that stream."""

    terminator = b""  # What follows the last chunk.

    def __init__(self, generation: Generation) -> None:
        self.generation = generation

    @abstractmethod
    def start(self) -> list[Json]:
        """Return the chunks that open the stream. As a rule, the first delta has arrived."""

    @abstractmethod
    def add(self, delta: Delta) -> list[Json]:
        """Return the chunks for one delta."""

    @abstractmethod
    def end(self) -> list[Json]:
        """Return the chunks that close the stream, once every choice has finished."""

    @abstractmethod
    def fail(self, error: ApiError) -> list[Json]:
        """Return the chunks that close a stream which has begun and cannot go on."""

    @abstractmethod
    def fold(self, chunks: list[Json]) -> Json:
        """Return the whole reply that a client would put together from these chunks."""

    def encode(self, chunk: Json) -> bytes:
        """Return a chunk as a server-sent event, which is named after the chunk's `type`."""
        name = b"event: %s\n" % chunk["type"].encode() if "type" in chunk else b""
        return name + b"data: " + msgspec.json.encode(chunk) + b"\n\n"

    def whole(self, deltas: list[Delta]) -> Json:
        """Return the reply that is not streamed, given all the generation's deltas."""
        chunks = self.start()
        for delta in deltas:
            chunks += self.add(delta)
        return self.fold(chunks + self.end())


class ParsedRequest(NamedTuple):
    request: GenerationRequest
    # It must not keep the request's body alive, which can be large.
    new_reply: Callable[[Generation], Reply]


class Endpoint(ABC, Generic[Body]):
    """One route that generates text."""

    body_type: type[Body]
    id_prefix: str

    @abstractmethod
    def parse(self, body: Body) -> ParsedRequest:
        """Translate a body to the neutral request. This runs on a worker thread."""

    def input_size(self, data: bytes) -> int:
        """Return how many bytes of input a body stands for, without parsing it."""
        return len(data)


def shared_options(body: GenerationOptions, **changes: Any) -> GenerationOptions:
    """Copy the parameters that all protocols share out of a body, leaving its messages behind."""
    values = {name: getattr(body, name) for name in GenerationOptions.__struct_fields__}
    return GenerationOptions(**values | changes)
