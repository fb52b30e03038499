"""The messages between rank 0 and the front end."""

from typing import Any

import msgspec
from msgspec.structs import replace

from lockstep.ranks.model_record import ModelRecord, TextDigests
from lockstep.ranks.tokenizer_info import TokenizerInfo
from lockstep.scheduler.commands import Command, CommandResult
from lockstep.scheduler.config import SchedulerConfig, SchedulerStats
from lockstep.scheduler.request import Outputs, Request


class FrontendReady(msgspec.Struct, tag=True):
    """The front end has started and has read the tokenizer, or `error` says why it has not."""

    error: str = ""
    tokenizer: TokenizerInfo | None = None
    digests: TextDigests = TextDigests()
    # After a restart, these are from the ranks before.
    stats: SchedulerStats | None = None
    record: ModelRecord | None = None


class Choice(msgspec.Struct, array_like=True):
    """What is particular to one choice of a request. The fields are those of `Request`."""

    id: str
    prompt_index: int
    seed: int
    max_tokens: int | None
    resumed: list[int] | None


class Submit(msgspec.Struct, tag=True):
    """A client's request, or the part of it that resumes. The front end has validated it."""

    shared: Request  # What the choices have in common.
    prompts: dict[int, list[int]]
    choices: list[Choice]

    @classmethod
    def pack(cls, requests: list[Request], prompt_indexes: list[int]) -> "Submit":
        pairs = list(zip(prompt_indexes, requests, strict=True))
        return cls(
            replace(requests[0], prompt=[], resumed=None),
            {index: each.prompt for index, each in pairs},
            [Choice(r.id, index, r.sampling.seed, r.max_tokens, r.resumed) for index, r in pairs],
        )

    def unpack(self) -> list[Request]:
        return [
            replace(
                self.shared,
                id=choice.id,
                prompt=self.prompts[choice.prompt_index],
                max_tokens=choice.max_tokens,
                sampling=replace(self.shared.sampling, seed=choice.seed),
                resumed=choice.resumed,
            )
            for choice in self.choices
        ]


class Abort(msgspec.Struct, tag=True):
    request_id: str
    answered: bool  # It ended at a stop string, and did not just lose its client.


class Control(msgspec.Struct, tag=True):
    """Rank 0 is to end its step, drop every request, and then do this. It replies `ControlDone`.

    The front end submits nothing meanwhile. Afterwards it resumes the requests that it still wants.
    """

    command: Command | None = None
    reset_prefix_cache: bool = False


class ControlDone(msgspec.Struct, tag=True):
    result: CommandResult


class Shutdown(msgspec.Struct, tag=True):
    """The front end has finished its work, and the ranks are to exit with this status."""

    status: int


class EngineReady(msgspec.Struct, tag=True):
    """The ranks can take requests. The first fields are those of `SchedulerConfig`."""

    vocab_size: int = 0
    max_seq_len: int = 0
    max_batch_size: int = 0  # This and the blocks are those of all attention groups together.
    block_size: int = 0
    num_blocks: int = 0
    prefix_caching: bool = False
    scheduling_policy: str = "fair"

    max_queue_size: int = 0
    max_queue_tokens: int | None = None
    world_size: int = 1
    staging_folder: str = ""  # That of rank 0's host.
    record: ModelRecord | None = None  # None if the ranks were given one, and have no weights yet.
    routed_experts: tuple[int, int, str] | None = None  # See `RoutedExperts.row_format`.

    @classmethod
    def of(cls, config: SchedulerConfig, **others: Any) -> "EngineReady":
        fields: dict[str, Any] = {
            name: getattr(config, name) for name in cls.__struct_fields__ if name in vars(config)
        }
        num_blocks = config.num_groups * config.num_blocks
        fields.update(others, max_batch_size=config.total_slots, num_blocks=num_blocks)
        return cls(**fields)


class Started(msgspec.Struct, tag=True):
    """These requests have got a slot. It is sent before their step, which may crash the ranks."""

    request_ids: list[str]
    when: float  # By the host's monotonic clock.


class StepUpdate(msgspec.Struct, tag=True):
    outputs: Outputs
    stats: SchedulerStats
    phase_seconds: dict[str, float]  # Spent in each phase since start-up.


class ExpertLoad(msgspec.Struct, tag=True):
    """How many rows have been routed to each expert, and to each rank, since start-up."""

    by_expert: list[list[int]] = []  # For each MoE layer.
    by_rank: list[int] = []


ToRank = FrontendReady | Submit | Abort | Control | Shutdown
ToFrontend = EngineReady | Started | StepUpdate | ExpertLoad | ControlDone
