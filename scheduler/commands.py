"""The commands that travel in a plan, and so run on all ranks between the same two steps."""

import msgspec


class WeightSource(msgspec.Struct, frozen=True):
    """Says where a set of weights is, so that ranks can load it again after a sleep or a crash."""

    folder: str | None = None  # None is the checkpoint that the server was started with.
    # Staged files of tensors from a trainer. They replace the folder's, and a later one wins.
    updates: list[str] = []
    # A hash of each tensor that the ranks have read. It is empty until they have.
    contents: dict[str, int] = {}
    digest: str = ""  # Of those that are not only a drafter's.


class TensorSpec(msgspec.Struct, frozen=True, array_like=True):
    name: str
    dtype: str  # As torch names it, such as "bfloat16".
    shape: list[int]


class LoadWeights(msgspec.Struct, frozen=True, tag=True):
    """Replace the ranks' weights. If that fails they have the old ones, or none."""

    source: WeightSource
    # Those of the source's `updates` that are new. All other tensors must have their `contents`.
    added: list[str] = []
    trial: bool = False  # Whether to load them with the smallest caches, and drop them again.


class DropWeights(msgspec.Struct, frozen=True, tag=True):
    """Give back the memory of the weights and the caches."""


class JoinTrainer(msgspec.Struct, frozen=True, tag=True):
    """Join a trainer's process group, in which rank r of the server is `rank_offset` + r."""

    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    group_name: str | None = None  # None is the trainer's default group.
    backend: str | None = None  # None is NCCL on GPUs, and Gloo on CPUs.


class ReceiveTensors(msgspec.Struct, frozen=True, tag=True):
    """Take one broadcast from the trainer for each tensor, and stage them in a file."""

    file: str
    tensors: list[TensorSpec]


class RemoveStaged(msgspec.Struct, frozen=True, tag=True):
    """Delete the staged files that are not listed."""

    keep: list[str]


Command = LoadWeights | DropWeights | JoinTrainer | ReceiveTensors | RemoveStaged


class CommandResult(msgspec.Struct, frozen=True):
    error: str = ""
    has_weights: bool = True  # Whether the ranks can run steps now.
    # After `LoadWeights`, its source with contents, and without the updates that others replace.
    source: WeightSource | None = None
