"""Finding the other ranks, from the environment that torchrun sets."""

import os
import sys
from dataclasses import dataclass
from datetime import timedelta

import structlog
import torch
import torch.distributed as dist

from collectives import shm
from collectives.distributed import Gloo, Nccl
from collectives.group import Group

log = structlog.get_logger()

# One rank may download a checkpoint for hours while the others wait. A rank that dies is noticed
# at once whatever this is.
START_TIMEOUT = 24 * 3600.0


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    world: int = 1
    local_rank: int = 0
    local_world: int = 1

    @classmethod
    def from_environment(cls) -> "Placement":
        if "LOCAL_WORLD_SIZE" not in os.environ:
            return cls()
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return cls(*(int(os.environ[name]) for name in names))


def join(placement: Placement) -> Group:
    """A group over Gloo, which works anywhere and is enough to agree on something better."""
    if placement.world == 1:
        return Group()
    if placement.world == placement.local_world and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", timeout=timedelta(seconds=START_TIMEOUT))
    return Group(placement.rank, placement.world, Gloo(START_TIMEOUT))


def upgrade(group: Group, device: torch.device, shared_memory: bool) -> None:
    """Move to the best transports. Plans stay on the host, so no idle rank waits inside NCCL."""
    if group.host is None:
        return
    if shared_memory:
        try:
            group.host = shm.connect(group.host, group.rank, group.world)
        except shm.Unavailable as reason:
            if group.rank == 0:
                log.warning("not using shared memory between ranks", reason=str(reason))
    group.tensors = Nccl(device, START_TIMEOUT) if device.type == "cuda" else group.host
    if shared_memory and isinstance(group.tensors, shm.SharedMemory):
        dist.destroy_process_group()  # Gloo's threads wake a hundred times a second, idle or not.
