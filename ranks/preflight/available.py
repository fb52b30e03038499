"""Measures how much memory a rank may use: a GPU's, or its share of the host's."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
import torch

from lockstep.ranks.preflight.units import MIB

# What a CUDA context takes, with its loaded modules.
DRIVER_BYTES = 768 * MIB
# What rank 0's host sets aside for the front end's processes.
FRONT_END_BYTES = 512 * MIB


class CgroupFiles(NamedTuple):
    """Where one version of cgroups reports its memory."""

    limit: str
    usage: str
    page_cache_keys: tuple[str, ...]  # Entries of memory.stat.


# By the type of the mounted file system: "cgroup2" is version 2, and "cgroup" is version 1.
CGROUP_FILES = {
    "cgroup2": CgroupFiles("memory.max", "memory.current", ("active_file", "inactive_file")),
    "cgroup": CgroupFiles(
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


class AvailableMemory(msgspec.Struct, frozen=True):
    """One rank's memory, in bytes. On a CPU, `total` and `free` are its even share of the host."""

    device: str
    total: int
    # This includes what the rank already holds, because the plan counts that as a cost too.
    free: int
    # What the interpreter or the GPU's driver holds before any weight is loaded.
    process: int
    threads: int = 1
    communicator: int | None = None  # What NCCL has taken of a GPU, if it has been set up.

    def budget(self, utilization: float) -> int:
        """Return the most that the rank may use: that share of the total, if so much is free."""
        return min(int(self.total * utilization), self.free)


def empty_gpu(size: int) -> AvailableMemory:
    """Describe a GPU of `size` bytes on which nothing else runs."""
    return AvailableMemory("cuda", total=size, free=size, process=DRIVER_BYTES)


def measure_memory(
    device: torch.device,
    ranks_on_host: int,
    threads: int,
    set_aside: int = 0,
    ranks_started: int | None = None,
    communicator: int | None = None,
) -> AvailableMemory:
    """Measure the memory that a rank on `device` has now.

    A GPU belongs to one rank. On a CPU, the host's ranks divide what is left after `set_aside`
    bytes. Each rank that has started (by default, all) is assumed to hold as much as this process.
    """
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        free += allocated_bytes(device) + DRIVER_BYTES + (communicator or 0)
        return AvailableMemory(
            "cuda", total, min(free, total), DRIVER_BYTES, communicator=communicator
        )
    total, free = host_memory()
    held = (ranks_started or ranks_on_host) * allocated_bytes(device)
    return AvailableMemory(
        "cpu",
        total=total // ranks_on_host,
        free=max(free + held - set_aside, 0) // ranks_on_host,
        process=psutil.Process().memory_info().rss,
        threads=threads,
    )


def allocated_bytes(device: torch.device) -> int:
    """Return what this process has allocated on the device. Mapped files are not counted."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Return the host's total and free bytes, within the limit of every cgroup above this process.

    Page cache counts as free, because the kernel drops it on demand.
    """
    host = psutil.virtual_memory()
    total, free = host.total, host.available
    for folder, files in _cgroups(root):
        # A cgroup sets no limit if it has no memory controller, or if its limit reads "max".
        with contextlib.suppress(OSError, ValueError):
            limit = int((folder / files.limit).read_text())
            usage = int((folder / files.usage).read_text())
            stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            page_cache = sum(int(stat.get(key, 0)) for key in files.page_cache_keys)
            total = min(total, limit)
            free = min(free, limit - max(usage - page_cache, 0))
    return total, max(free, 0)


def _cgroups(root: Path) -> Iterator[tuple[Path, CgroupFiles]]:
    """Yield the folder of this process's memory cgroup, and of each cgroup above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
        mounts = (root / "proc/self/mountinfo").read_text().splitlines()
    except OSError:
        return
    own_cgroups = {}
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own_cgroups["cgroup2"] = Path(path)
        elif "memory" in controllers.split(","):
            own_cgroups["cgroup"] = Path(path)
    for line in mounts:
        mount, _, source = line.partition(" - ")
        mount_root, mount_point = mount.split()[3:5]
        file_system = source.partition(" ")[0]
        if file_system not in own_cgroups:
            continue
        # A container is often shown only its own cgroup, as the root of the mount.
        own = own_cgroups[file_system]
        relative = own.relative_to(mount_root) if own.is_relative_to(mount_root) else Path()
        for level in (relative, *relative.parents):
            yield root / mount_point.lstrip("/") / level, CGROUP_FILES[file_system]
