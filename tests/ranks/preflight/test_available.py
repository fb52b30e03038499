"""Measuring the memory that a rank may use."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from lockstep.ranks.preflight import available
from lockstep.ranks.preflight.available import (
    DRIVER_BYTES,
    AvailableMemory,
    host_memory,
    measure_memory,
)

V2_MOUNTS = "30 1 0:1 {root} /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
V1_MOUNTS = (
    "31 1 0:2 {root} /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
    "32 1 0:3 {root} /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory\n"
)


def v2_files(limit, used):
    stat = "anon 5\nfile 900\nshmem 600\nactive_file 100\ninactive_file 200\n"
    return {"memory.max": limit, "memory.current": used, "memory.stat": stat}


def v1_files(limit, used):
    stat = "inactive_file 7\ntotal_active_file 100\ntotal_inactive_file 200\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


@pytest.mark.parametrize(
    ("membership", "mounts", "groups", "expected"),
    [
        ("0::/", V2_MOUNTS.format(root="/"), {"": v2_files(5000, 1000)}, (5000, 4300)),
        (
            "0::/pod/box",
            V2_MOUNTS.format(root="/"),
            {"pod/box": v2_files(5000, 1000)},
            (5000, 4300),
        ),
        (
            "0::/pod/box",
            V2_MOUNTS.format(root="/"),
            {"pod/box": v2_files("max", 1000), "pod": v2_files(9000, 8000)},
            (9000, 1300),
        ),
        ("0::/", V2_MOUNTS.format(root="/"), {"": v2_files(500, 1000)}, (500, 0)),
        (
            "3:cpu:/\n2:memory:/a",
            V1_MOUNTS.format(root="/"),
            {"memory/a": v1_files(5000, 900)},
            (5000, 4400),
        ),
        (
            "2:memory:/box",
            V1_MOUNTS.format(root="/box"),
            {"memory": v1_files(5000, 900)},
            (5000, 4400),
        ),
    ],
)
def test_a_cgroup_limits_memory_and_its_page_cache_is_free(
    tmp_path, membership, mounts, groups, expected
):
    files = {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts}
    for group, values in groups.items():
        files |= {f"sys/fs/cgroup/{group}/{name}": value for name, value in values.items()}
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n".replace("\n\n", "\n"))
    assert host_memory(tmp_path) == expected


def test_without_cgroups_the_host_decides(tmp_path, monkeypatch):
    host = SimpleNamespace(total=9000, available=7000, free=100)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    assert host_memory(tmp_path) == (9000, 7000)


@pytest.mark.parametrize(("free", "budget"), [(1000, 900), (900, 900), (600, 600)])
def test_the_budget_is_a_share_of_the_total_and_no_more_than_is_free(free, budget):
    assert AvailableMemory("cuda", total=1000, free=free, process=0).budget(0.9) == budget


@pytest.mark.parametrize(
    ("arguments", "free"),
    [
        ({}, (6000 + 4 * 100) // 4),
        ({"set_aside": 400}, (6000 + 4 * 100 - 400) // 4),
        ({"ranks_started": 1}, (6000 + 100) // 4),
        ({"set_aside": 10000}, 0),
    ],
)
def test_cpu_ranks_divide_the_host_and_what_they_hold_counts_as_free(monkeypatch, arguments, free):
    monkeypatch.setattr(available, "host_memory", lambda: (8000, 6000))
    monkeypatch.setattr(available, "allocated_bytes", lambda device: 100)
    memory = measure_memory(torch.device("cpu"), ranks_on_host=4, threads=2, **arguments)
    assert (memory.total, memory.free, memory.threads) == (2000, free, 2)


def test_a_gpu_is_not_divided_and_what_its_rank_holds_counts_as_free(monkeypatch):
    total, free = 8 << 30, 5 << 30
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, total))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 100)
    memory = measure_memory(torch.device("cuda"), ranks_on_host=4, threads=2, set_aside=400)
    assert (memory.total, memory.free) == (total, free + 100 + DRIVER_BYTES)
