"""Forms the process group, through the store that torchrun keeps, and chooses its transports."""

import ipaddress
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta

import structlog
import torch.distributed as dist

from lockstep.collectives.group import Group
from lockstep.collectives.order import CollectiveError, Tag
from lockstep.collectives.rank_info import RankInfo, name_numbers
from lockstep.collectives.routes import interface_towards
from lockstep.collectives.transports import shm
from lockstep.collectives.transports.gloo import Gloo
from lockstep.collectives.transports.nccl import Nccl

log = structlog.get_logger()

# One rank may download a checkpoint for hours while the others wait. A rank that dies is noticed
# at once, however long this timeout is.
START_TIMEOUT = 24 * 3600.0
POLL_SECONDS = 0.05


def rendezvous(
    rank_info: RankInfo,
    timeout: float = 600.0,
    token: str = "",
    on_present: Callable[[str, str], None] = lambda address, token: None,
    on_collective: Callable[[Tag], None] = lambda tag: None,
) -> Group:
    """Wait for all ranks, and return a group over Gloo, which works anywhere.

    Once all are present, `on_present` gets the address of rank 0's host and rank 0's `token`, with
    which the monitors connect to each other.
    """
    if rank_info.world_size == 1:
        return Group(on_collective=on_collective)
    rank, world_size = rank_info.rank, rank_info.world_size
    store, *_ = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    # torchrun's store outlives a restart of the ranks, so each attempt has keys of its own.
    store = dist.PrefixStore(f"lockstep/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    master = "127.0.0.1" if rank_info.one_host else _resolve(os.environ["MASTER_ADDR"], timeout)
    messages = _gather_through_store(store, rank_info, f"{master} {token}", timeout)
    addresses, _, tokens = zip(*(message.partition(" ") for message in messages), strict=True)
    # Many hosts resolve their own name to loopback. Another rank then knows the real address.
    master = next((a for a in (master, *addresses) if not _is_loopback(a)), master)
    on_present(master, tokens[0])
    if interface := interface_towards(master):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    limit = timedelta(seconds=START_TIMEOUT)
    dist.init_process_group("gloo", timeout=limit, store=store, rank=rank, world_size=world_size)
    store.delete_key(f"present/{rank}")  # All have read it by now, and it may hold the token.
    return Group(rank, world_size, Gloo(START_TIMEOUT), on_collective)


def _resolve(name: str, timeout: float) -> str:
    """Look a host name up, retrying until the timeout. Prefers an address that has a route."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            found = [str(entry[4][0]) for entry in socket.getaddrinfo(name, None)]
            return next(filter(interface_towards, found), found[0])
        except socket.gaierror as error:
            if time.monotonic() > deadline:
                raise CollectiveError(f"cannot look up {name}: {error.strerror}") from None
        time.sleep(1)


def _gather_through_store(
    store: dist.Store, rank_info: RankInfo, message: str, timeout: float
) -> list[str]:
    keys = [f"present/{rank}" for rank in range(rank_info.world_size)]
    store.set(keys[rank_info.rank], message)
    deadline = time.monotonic() + timeout
    while not store.check(keys):
        missing = [rank for rank, key in enumerate(keys) if not store.check([key])]
        if missing and time.monotonic() > deadline:
            raise CollectiveError(
                f"{name_numbers('rank', missing)} did not join within {timeout:g} s"
            )
        time.sleep(POLL_SECONDS * len(missing) ** 0.5)
    return [store.get(key).decode() for key in keys]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def upgrade_transports(group: Group, shared_memory: bool) -> None:
    """Move from Gloo to shared memory where possible. Tensors that go over NCCL stay there.

    Byte messages such as plans stay on the host, so that no idle rank waits inside NCCL.
    """
    if group.host is None:
        return
    if shared_memory:
        try:
            group.host = shm.connect(group.host, group.rank, group.world_size)
        except shm.Unavailable as reason:
            if group.rank == 0:
                log.warning("not using shared memory between ranks", reason=str(reason))
    if not isinstance(group.tensors, Nccl):
        group.tensors = group.host
    if shared_memory and isinstance(group.tensors, shm.SharedMemory):
        dist.destroy_process_group()  # Gloo's threads wake a hundred times a second, idle or not.
