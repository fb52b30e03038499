"""Two torchrun nodes on loopback start from a mock hub."""

import json
import threading
from contextlib import ExitStack, contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.scheduler.request import Request
from tests.support.mock_hub import REPO, MockHub, cached_files, expert_shard, sharded
from tests.support.processes import Server, free_port
from tests.support.rig import Rig, prompt

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(glm, tmp_path):
    with MockHub(sharded(glm, tmp_path / "published")) as hub:
        yield hub


@contextmanager
def two_nodes(hub, caches, options=""):
    options += f" --speculative off --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    with ExitStack() as stack:
        yield [
            stack.push(
                Server(REPO, f"{options} --node-rank {node} --download-dir {cache}", env=hub.env)
            )
            for node, cache in enumerate(caches)
        ]


def errors_of(nodes):
    assert [node.finish(60) for node in nodes] == [1, 1]
    return [next(e["event"] for e in node.events() if e["level"] == "error") for node in nodes]


def test_each_host_fetches_only_the_experts_that_a_profile_gives_it(hub, glm, tmp_path):
    # Rank 0 gets experts 0, 3, 4 and 7.
    profile = tmp_path / "profile.json"
    profile.write_text(json.dumps({"format": 1, "rows": [[80, 70, 60, 50, 40, 30, 20, 10]] * 2}))
    caches = [tmp_path / "host0", tmp_path / "host1"]
    with two_nodes(hub, caches, f"--expert-profile {profile}") as (leader, worker):
        expected = Rig(glm).run([Request("r", prompt(30), 20)])["r"]
        leader.wait_until_serving()
        assert leader.tokens(prompt(30), 20) == expected.tokens
        (first,), (second,) = leader.events("rank ready"), worker.events("rank ready")
        assert first["kv_blocks"] == second["kv_blocks"]
    for cache, experts in zip(caches, [(0, 3, 4, 7), (1, 2, 5, 6)], strict=True):
        held = {name for name in cached_files(cache) if name.endswith(".safetensors")}
        assert held == {"layers-0.safetensors", *map(expert_shard, experts)}


def test_hosts_that_share_a_cache_fetch_each_shard_once(hub, tmp_path):
    with two_nodes(hub, [tmp_path / "shared"] * 2) as (leader, _):
        leader.wait_until_serving()
    fetched = sorted(name for name in hub.downloads if name.endswith(".safetensors"))
    assert fetched == [*map(expert_shard, range(8)), "layers-0.safetensors"]


def test_a_misshapen_tensor_that_only_one_host_holds_stops_both(hub, tmp_path):
    path, name = hub.folder / expert_shard(7), "model.layers.1.mlp.experts.7.up_proj.weight"
    save_file({k: v.clone() for k, v in load_file(path).items()} | {name: torch.ones(3)}, path)
    with two_nodes(hub, [tmp_path / "host0", tmp_path / "host1"]) as nodes:
        assert all(f"cannot start: {name} has shape [3]" in error for error in errors_of(nodes))


def test_a_failed_download_stops_a_host_that_is_still_downloading(hub, tmp_path):
    finished = threading.Event()

    def before_sending(name):
        if name == expert_shard(0):
            finished.wait(120)
        return 403 if name == expert_shard(7) else None

    hub.before_sending = before_sending
    with two_nodes(hub, [tmp_path / "host0", tmp_path / "host1"]) as nodes:
        try:
            assert all("failed: 403" in error for error in errors_of(nodes))
        finally:
            finished.set()
