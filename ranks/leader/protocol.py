"""What rank 0 and the front end say to each other."""

import msgspec

from scheduler.config import Counts
from scheduler.request import Output, Request


class Hello(msgspec.Struct, tag=True):
    """The front end has started, or cannot."""

    problem: str = ""
    tokenizer_json: str = ""
    eos_tokens: list[int] = []
    enders: frozenset[int] | None = None  # For the watchdog: those that end a line or a sentence.


class Submit(msgspec.Struct, tag=True):
    requests: list[Request]


class Abort(msgspec.Struct, tag=True):
    request: str
    answered: bool  # It met a stop string, rather than losing its client.


class Goodbye(msgspec.Struct, tag=True):
    """The front end's job is done."""

    status: int


class Ready(msgspec.Struct, tag=True):
    vocab_size: int = 0
    max_seq_len: int = 0
    max_batch_size: int = 0
    max_queue_size: int = 0
    max_queue_tokens: int | None = None


class Update(msgspec.Struct, tag=True):
    outputs: list[Output]
    counts: Counts
    began: float  # When the step did, by the host's monotonic clock.
    started: list[str]  # Requests that got a slot in it.
    seconds: dict[str, float]  # Spent in each phase since start-up.


class Load(msgspec.Struct, tag=True):
    """Rows routed since start-up."""

    by_expert: list[list[int]] = []  # For each MoE layer.
    by_rank: list[int] = []


ToRank = Hello | Submit | Abort | Goodbye
ToFrontEnd = Ready | Update | Load
