"""The messages between the grammar validator and its subprocess."""

import enum

import msgspec

HEARTBEAT_SECONDS = 0.5


class Trial(msgspec.Struct, tag=True):
    id: int
    text: str
    frame: str | None
    max_seconds: float  # Of processor time.
    max_bytes: int
    schema: str | None = None  # With this, `text` is no grammar but an answer, which must fit it.


class Cancel(msgspec.Struct, tag=True):
    id: int


class Outcome(enum.Enum):
    VALID = "valid"
    INVALID = "invalid"
    OVER_LIMIT = "over_limit"  # Of time, memory or stack.
    INTERRUPTED = "interrupted"  # From outside, which says nothing about the grammar.


class Report(msgspec.Struct):
    id: int
    outcome: Outcome
    text: str = ""  # A valid grammar's source, or what is wrong with an invalid one.
