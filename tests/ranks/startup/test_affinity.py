import os

import psutil
import pytest

from lockstep.ranks.startup import affinity
from lockstep.ranks.startup.affinity import Core, advice, read_cores, share_of
from tests.support.processes import FRONT_END, Server
from tests.support.selection import needs


@pytest.fixture
def two_sockets(tmp_path):
    """Eight cores that alternate between two nodes. CPUs n and n + 8 are one core."""
    for cpu in range(16):
        folder = tmp_path / f"cpu/cpu{cpu}"
        (folder / "topology").mkdir(parents=True)
        (folder / f"node{cpu % 2}").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    return tmp_path


@pytest.mark.parametrize(
    ("ranks", "threads", "firsts"),
    [
        (1, 8, ["02461357"]),
        (2, 4, ["0246", "1357"]),
        (2, 1, ["0246", "1357"]),
        (3, 2, ["02", "461", "357"]),
        (4, 2, ["02", "46", "13", "57"]),
        (2, 5, ["02461357"] * 2),
        (9, 1, ["02461357"] * 9),
    ],
)
def test_ranks_take_whole_cores_node_by_node(two_sockets, ranks, threads, firsts):
    cores = read_cores(set(range(16)), two_sockets)
    shares = [[core.cpus for core in share_of(cores, n, ranks, threads)] for n in range(ranks)]
    assert shares == [[(int(cpu), int(cpu) + 8) for cpu in own] for own in firsts]


def test_only_allowed_cpus_count_and_an_unknown_one_is_a_core(two_sockets):
    (two_sockets / "cpu/cpu2/topology/thread_siblings_list").write_text("2-4,7\n")
    expected = [Core(0, (2,)), Core(0, (99,)), Core(1, (1, 9))]
    assert read_cores({1, 2, 9, 99}, two_sockets) == expected


def test_a_rank_for_each_node_is_advised(two_sockets):
    cores = read_cores(set(range(16)), two_sockets)
    assert [len(advice(cores, ranks)) for ranks in (1, 2, 3, 4)] == [1, 0, 1, 0]
    assert "--ranks 2" in advice(cores, 1)[0] and not advice(cores[:4], 1)


@pytest.mark.slow
@needs("two cores", len(affinity.own_cores()) > 1)
@pytest.mark.parametrize("binds", [True, False])
def test_every_thread_of_a_rank_keeps_to_its_cores_and_the_front_end_to_none(granite, binds):
    with Server(granite, "--numa-bind" if binds else "--no-numa-bind") as server:
        server.complete([3], 2)
        (first,), (second,) = (
            {frozenset(os.sched_getaffinity(each.id)) for each in server.rank(rank).threads()}
            for rank in (0, 1)
        )
        everything = set(psutil.Process().cpu_affinity())
        assert first | second == everything == set(server.child(FRONT_END).cpu_affinity())
        assert first.isdisjoint(second) == binds == bool(server.events("rank bound"))
