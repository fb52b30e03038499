"""The messages between rank 0 and the front end."""

import msgspec

from ranks.tokenizer_info import TokenizerInfo
from scheduler.config import SchedulerStats
from scheduler.request import Request, RequestOutput


class FrontendReady(msgspec.Struct, tag=True):
    """The front end has started and has read the tokenizer, or `error` says why it has not."""

    error: str = ""
    tokenizer: TokenizerInfo | None = None


class Submit(msgspec.Struct, tag=True):
    requests: list[Request]


class Abort(msgspec.Struct, tag=True):
    request_id: str
    answered: bool  # It ended at a stop string, and did not just lose its client.


class Shutdown(msgspec.Struct, tag=True):
    """The front end has finished its work, and the ranks are to exit with this status."""

    status: int


class EngineReady(msgspec.Struct, tag=True):
    """The ranks can take requests. Each field is the `SchedulerConfig` field of that name."""

    vocab_size: int = 0
    max_seq_len: int = 0
    max_batch_size: int = 0
    max_queue_size: int = 0
    max_queue_tokens: int | None = None
    block_size: int = 0
    num_blocks: int = 0
    prefix_caching: bool = False


class StepUpdate(msgspec.Struct, tag=True):
    outputs: list[RequestOutput]
    stats: SchedulerStats
    began: float  # When the step began, by the host's monotonic clock.
    started: list[str]  # The requests that got a slot in this step.
    phase_seconds: dict[str, float]  # Spent in each phase since start-up.


class ExpertLoad(msgspec.Struct, tag=True):
    """How many rows have been routed to each expert, and to each rank, since start-up."""

    by_expert: list[list[int]] = []  # For each MoE layer.
    by_rank: list[int] = []


ToRank = FrontendReady | Submit | Abort | Shutdown
ToFrontend = EngineReady | StepUpdate | ExpertLoad
