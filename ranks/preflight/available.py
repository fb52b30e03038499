"""How much memory a rank may use."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil
import torch

# A CUDA context with its loaded modules.
DRIVER_BYTES = 768 << 20
# What the front end's processes are left, on rank 0's host.
FRONT_END_BYTES = 512 << 20
# By file system: the limit, the usage, and the page cache's entries in memory.stat.
CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "cgroup": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


class AvailableMemory(msgspec.Struct, frozen=True):
    device: str
    total: int  # Of this and the next, the rank's even share.
    free: int  # With what the rank holds already, since the plan counts that too.
    process: int  # What the interpreter or the driver holds before any weight.
    threads: int = 1

    def budget(self, utilization: float) -> int:
        return min(int(self.total * utilization), self.free)


def empty_gpu(size: int) -> AvailableMemory:
    return AvailableMemory("cuda", size, size, DRIVER_BYTES)


def measure_memory(
    device: torch.device, sharing: int, threads: int, kept: int = 0, started: int | None = None
) -> AvailableMemory:
    """`sharing` ranks divide the host's memory, after `kept` bytes are set aside.

    Those that have `started`, by default all, are taken to hold as much as this process does.
    """
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        free += allocated_bytes(device) + DRIVER_BYTES
        return AvailableMemory("cuda", total, min(free, total), DRIVER_BYTES)
    total, free = host_memory()
    free = max(free - kept + (started or sharing) * allocated_bytes(device), 0) // sharing
    return AvailableMemory(
        "cpu", total // sharing, free, psutil.Process().memory_info().rss, threads
    )


def allocated_bytes(device: torch.device) -> int:
    """What this process has allocated there. Mapped files are not counted."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Total and free bytes, within every cgroup that this process is in or under."""
    host = psutil.virtual_memory()
    total, free = host.total, host.available
    for folder, kind in _cgroups(root):
        limit_file, usage_file, cache_keys = CGROUP_FILES[kind]
        with contextlib.suppress(OSError, ValueError):  # No memory controller, or "max".
            limit = int((folder / limit_file).read_text())
            used = int((folder / usage_file).read_text())
            stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            used -= sum(int(stat.get(key, 0)) for key in cache_keys)
            total, free = min(total, limit), min(free, limit - max(used, 0))
    return total, max(free, 0)


def _cgroups(root: Path) -> Iterator[tuple[Path, str]]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
        mounts = (root / "proc/self/mountinfo").read_text().splitlines()
    except OSError:
        return
    paths = {}
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in mounts:
        mount, _, about = line.partition(" - ")
        (shown, point), kind = mount.split()[3:5], about.partition(" ")[0]
        if kind in paths:
            # A container is often shown only its own cgroup, as the root of the mount.
            inside = paths[kind].is_relative_to(shown)
            own = paths[kind].relative_to(shown) if inside else Path()
            for level in (own, *own.parents):
                yield root / point.lstrip("/") / level, kind
