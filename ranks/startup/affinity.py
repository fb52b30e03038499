"""Keeps a rank to its own cores, or to those beside its GPU.

Linux takes a page from the NUMA node of the core that first writes to it. So a rank that is bound
before it loads has its weights and caches on its own node, for as long as that has room.
"""

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import structlog
import torch

from lockstep.collectives.rank_info import RankInfo

log = structlog.get_logger()

SYSTEM = Path("/sys/devices/system")
PCI_DEVICES = Path("/sys/bus/pci/devices")


class Core(NamedTuple):
    node: int
    cpus: tuple[int, ...]  # Its hardware threads.


def read_cores(allowed: set[int], system: Path = SYSTEM) -> list[Core]:
    """Return the physical cores that have any of the `allowed` CPUs, node by node."""
    cores = set()
    for cpu in allowed:
        folder, siblings = system / f"cpu/cpu{cpu}", {cpu}
        with contextlib.suppress(OSError):  # Some sandboxes show no topology.
            siblings = _cpu_list((folder / "topology/thread_siblings_list").read_text()) & allowed
        nodes = (int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*"))
        cores.add(Core(next(nodes, 0), tuple(sorted(siblings))))
    return sorted(cores)


def own_cores() -> list[Core]:
    """Return those of this process, or none where the system does not say."""
    return read_cores(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def share_of(cores: list[Core], local_rank: int, ranks: int, threads: int) -> list[Core]:
    """Return a rank's part of the cores, or all of them if a part would be too few for it."""
    if len(cores) < ranks * threads:
        return cores
    return cores[local_rank * len(cores) // ranks : (local_rank + 1) * len(cores) // ranks]


def advice(cores: list[Core], ranks: int) -> list[str]:
    """Say so if some of a host's ranks would read their weights from another NUMA node."""
    nodes = len({core.node for core in cores})
    if nodes < 2 or ranks % nodes == 0:
        return []
    return [
        f"This host has {nodes} NUMA nodes. With --ranks {nodes}, each rank keeps to one, and "
        "reads only its own node's memory."
    ]


def bind(wanted: bool | None, device: torch.device, rank_info: RankInfo, threads: int) -> None:
    """Bind this process as `--numa-bind` says. The threads that it starts later inherit that."""
    cores = own_cores()
    if wanted is None:  # Within one node binding gains nothing, and loses beside a busy process.
        wanted = device.type == "cpu" and len({core.node for core in cores}) > 1
    if not (cores and wanted):
        return
    if device.type == "cuda":
        node = _node_of(device)
        own = [core for core in cores if core.node == node]
    elif os.sched_getaffinity(0) != os.sched_getaffinity(os.getppid()):
        return  # Whatever started this rank has bound it.
    else:
        own = share_of(cores, rank_info.local_rank, rank_info.local_world_size, threads)
        for sentence in advice(cores, rank_info.local_world_size) * (rank_info.local_rank == 0):
            log.info(sentence)
    if own and own != cores:
        cpus = sorted(cpu for core in own for cpu in core.cpus)
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cpus)
        log.info("rank bound", cpus=cpus, numa_nodes=sorted({core.node for core in own}))


def _node_of(device: torch.device) -> int:
    """Return -1 where it is not known, as the kernel does."""
    card: Any = torch.cuda.get_device_properties(device)  # Its stub lacks these fields.
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    path = PCI_DEVICES / address / "numa_node"
    return int(path.read_text()) if path.exists() else -1


def _cpu_list(text: str) -> set[int]:
    """Parse the kernel's form, such as `0-3,8`."""
    ranges = ([*map(int, part.split("-"))] for part in text.split(","))
    return {cpu for ends in ranges for cpu in range(ends[0], ends[-1] + 1)}
