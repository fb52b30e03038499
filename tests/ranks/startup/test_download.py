"""Which files start-up fetches from the hub, and what it does when it cannot."""

import errno
import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants, file_download
from safetensors.torch import load_file, save_file

from lockstep.model.loading import hub as hub_files
from lockstep.model.loading.checkpoint import INDEX_FILE
from lockstep.ranks.options import Options
from lockstep.ranks.preflight.units import format_bytes
from lockstep.ranks.startup.consensus import StartupError
from lockstep.ranks.startup.startup import Startup
from lockstep.scheduler.request import Request
from tests.support.mock_hub import REPO, MockHub, cached_files, expert_shard, sharded
from tests.support.rig import Rig, prompt

REQUEST = Request("r", prompt(20), 10)
READ = {"layers-0.safetensors", *map(expert_shard, range(8))}


@pytest.fixture
def hub(glm, tmp_path, monkeypatch):
    with MockHub(sharded(glm, tmp_path / "published")) as hub:
        hub.serve_this_process(monkeypatch)
        yield hub


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def start(cache):
    """Return a function that loads the hub's model, and returns its folder."""

    def load(**options):
        usual = {"device": "cpu", "speculative": "off", "download_dir": str(cache)}
        startup = Startup(Options(REPO, **usual | options))
        folder = startup.read_config()
        startup.load()
        return folder

    return load


def shards(names):
    return sorted(name for name in names if name.endswith(".safetensors"))


def add_to_index(folder, tensors):
    index = json.loads((folder / INDEX_FILE).read_text())
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": index["weight_map"] | tensors}))


def publish(hub, *names):
    for name in names:
        (hub.folder / name).parent.mkdir(exist_ok=True)
        (hub.folder / name).write_text(json.dumps({"name": name}))


def test_only_the_shards_that_are_read_are_fetched(hub, start, glm, capfd):
    publish(hub, "consolidated.safetensors", "original/model.safetensors", "model-old.safetensors")
    save_file({"model.visual.w": torch.zeros(2)}, hub.folder / "vision.safetensors")
    add_to_index(hub.folder, {"model.visual.w": "vision.safetensors"})
    folder = start()
    assert shards(hub.downloads) == sorted(READ)
    assert f"Fetching {len(READ)} files" in capfd.readouterr().err
    assert Rig(folder).bits([REQUEST]) == Rig(glm).bits([REQUEST])

    hub.downloads.clear()
    start(speculative="mtp")
    assert hub.downloads == ["mtp.safetensors"]


def test_the_small_files_that_plan_and_serve_fetch(hub, cache):
    for_serving = {"tiktoken.model", "tokenizer.model", "encoding/encoding_dsv32.py"}
    unrelated = {"eval/results.json", "original/config.json", "modeling_tiny.py", "notes.txt"}
    publish(hub, "hf_quant_config.json", *for_serving, *unrelated)
    hub_files.fetch_config_files(REPO, cache=str(cache), files=hub_files.CONFIG_FILES)
    assert cached_files(cache) == {"config.json", "hf_quant_config.json", INDEX_FILE}
    hub_files.fetch_config_files(REPO, cache=str(cache))
    assert cached_files(cache) >= {"tokenizer.json", "chat_template.jinja", *for_serving}
    assert not cached_files(cache) & unrelated


@pytest.mark.parametrize("left_over_index", [False, True])
def test_a_model_in_a_single_file(hub, start, glm, left_over_index):
    for path in hub.folder.rglob("*.safetensors"):
        path.unlink()
    if not left_over_index:
        (hub.folder / INDEX_FILE).unlink()
    error = "which is not on the hub" if left_over_index else "neither model.safetensors nor"
    with pytest.raises(StartupError, match=error):
        start()
    shutil.copy(glm / "model.safetensors", hub.folder)
    hub.commit = "b" * 40
    start()
    assert shards(hub.downloads) == ["model.safetensors"]


@pytest.mark.parametrize("shard", ["../../other.safetensors", "/other.safetensors", "a\\b", ""])
def test_an_index_that_leads_out_of_its_folder_is_refused(hub, start, shard):
    add_to_index(hub.folder, {"model.norm.weight": shard})
    with pytest.raises(StartupError, match="not a file inside its folder"):
        start()
    assert not shards(hub.downloads)


def test_a_tensor_that_nothing_reads_is_refused_though_its_shard_is_not_fetched(hub, start):
    add_to_index(hub.folder, {"model.adapter.weight": "adapter.safetensors"})
    with pytest.raises(StartupError, match=r"tensor model\.adapter\.weight that .* has no use for"):
        start()


def test_the_disk_must_hold_what_is_not_cached_yet(hub, start, monkeypatch):
    start()
    # A new commit changes one shard. The cache has the others' contents under the old commit.
    changed = hub.folder / expert_shard(1)
    save_file({k: -v for k, v in load_file(changed).items()}, changed)
    hub.commit, size = "b" * 40, changed.stat().st_size
    hub.downloads.clear()
    disk = SimpleNamespace(free=size - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    numbers = f"download {format_bytes(size)} of {REPO}, .* Free 1 B there, or give --download-dir"
    with pytest.raises(StartupError, match=numbers):
        start()
    assert not hub.downloads
    disk.free = size
    start()
    assert hub.downloads == [expert_shard(1)]


def test_a_disk_that_fills_during_the_download_is_named(hub, start, cache, monkeypatch):
    def fill_disk(*arguments, **more):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    hub_files.fetch_config_files(REPO, cache=str(cache))
    monkeypatch.setattr(file_download, "http_get", fill_disk)
    with pytest.raises(StartupError, match=f"into {cache}.* No space left.* --download-dir"):
        start()


def test_a_draft_model_is_fetched_too(hub, granite, draft, cache):
    hub.folder = draft
    rig = Rig(granite, speculative="auto", draft_model=REPO, download_dir=str(cache))
    assert rig.executor.runner.decoder.drafter
    assert shards(hub.downloads) == ["model.safetensors"]


def test_offline_the_cache_need_hold_only_what_is_read(hub, start, monkeypatch):
    folder = start()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert start() == folder
    with pytest.raises(StartupError, match=r"lacks mtp\.safetensors, and fetching it .* failed"):
        start(speculative="mtp")


def test_an_interrupted_download_goes_on_with_the_shards_that_it_lacks(hub, start, cache):
    hub.before_sending = lambda name: 403 if name == expert_shard(5) else None
    with pytest.raises(StartupError, match=f"Downloading the weights of {REPO} .* failed: 403"):
        start()
    assert shards(cached_files(cache))
    # A killed process leaves a part behind. One that is still growing is another host's.
    (blobs,) = cache.glob("models--*/blobs")
    abandoned, growing = blobs / "etag.1.incomplete", blobs / "etag.2.incomplete"
    growing.touch(), abandoned.touch(), os.utime(abandoned, (0, 0))
    hub.before_sending = lambda name: None
    start()
    assert shards(hub.downloads) == sorted(READ)
    assert (abandoned.exists(), growing.exists()) == (False, True)


def test_a_folder_may_lack_only_the_shards_that_are_not_read(glm, tmp_path):
    folder = sharded(glm, tmp_path / "copy")
    (folder / "mtp.safetensors").unlink()
    assert Rig(folder).plan.fits
    with pytest.raises(StartupError, match=r"lacks mtp\.safetensors\. Fetch it again"):
        Rig(folder, speculative="mtp")
