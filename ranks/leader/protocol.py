"""What rank 0 and the front end say to each other."""

import msgspec

from scheduler.config import SchedulerStats
from scheduler.request import Request, RequestOutput


class FrontendReady(msgspec.Struct, tag=True):
    """The front end has started, or cannot."""

    error: str = ""
    tokenizer_json: str = ""
    eos_tokens: list[int] = []
    sentence_end_tokens: frozenset[int] | None = (
        None  # For the watchdog: those that end a line or a sentence.
    )


class Submit(msgspec.Struct, tag=True):
    requests: list[Request]


class Abort(msgspec.Struct, tag=True):
    request_id: str
    answered: bool  # It met a stop string, rather than losing its client.


class Shutdown(msgspec.Struct, tag=True):
    """The front end's job is done."""

    status: int


class EngineReady(msgspec.Struct, tag=True):
    vocab_size: int = 0
    max_seq_len: int = 0
    max_batch_size: int = 0
    max_queue_size: int = 0
    max_queue_tokens: int | None = None


class StepUpdate(msgspec.Struct, tag=True):
    outputs: list[RequestOutput]
    stats: SchedulerStats
    began: float  # When the step did, by the host's monotonic clock.
    started: list[str]  # Requests that got a slot in it.
    phase_seconds: dict[str, float]  # Spent in each phase since start-up.


class ExpertLoad(msgspec.Struct, tag=True):
    """Rows routed since start-up."""

    by_expert: list[list[int]] = []  # For each MoE layer.
    by_rank: list[int] = []


ToRank = FrontendReady | Submit | Abort | Shutdown
ToFrontend = EngineReady | StepUpdate | ExpertLoad
