import pytest

from ranks.preflight.available import host_memory

V2 = "30 1 0:1 {shown} /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
V1 = (
    "31 1 0:2 {shown} /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
    "32 1 0:3 {shown} /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory\n"
)


def v2(limit, used):
    stat = "anon 5\nfile 900\nshmem 600\nactive_file 100\ninactive_file 200\n"
    return {"memory.max": limit, "memory.current": used, "memory.stat": stat}


def v1(limit, used):
    stat = "inactive_file 7\ntotal_active_file 100\ntotal_inactive_file 200\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


@pytest.mark.parametrize(
    ("membership", "mounts", "groups", "expected"),
    [
        ("0::/", V2.format(shown="/"), {"": v2(5000, 1000)}, (5000, 4300)),
        ("0::/pod/box", V2.format(shown="/"), {"pod/box": v2(5000, 1000)}, (5000, 4300)),
        (
            "0::/pod/box",
            V2.format(shown="/"),
            {"pod/box": v2("max", 1000), "pod": v2(9000, 8000)},
            (9000, 1300),
        ),
        ("0::/", V2.format(shown="/"), {"": v2(500, 1000)}, (500, 0)),
        ("3:cpu:/\n2:memory:/a", V1.format(shown="/"), {"memory/a": v1(5000, 900)}, (5000, 4400)),
        ("2:memory:/box", V1.format(shown="/box"), {"memory": v1(5000, 900)}, (5000, 4400)),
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
