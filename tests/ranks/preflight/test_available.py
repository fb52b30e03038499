"""Measuring the memory that a rank may use."""

import pytest

from ranks.preflight.available import host_memory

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


def test_without_cgroups_the_host_decides(tmp_path):
    total, free = host_memory(tmp_path)
    assert total >= host_memory()[0] > 0
    assert 0 < free < total
