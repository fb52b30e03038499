"""Reading tensors from safetensors files, and choosing the shards that a rank needs."""

import contextlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from lockstep.collectives.group import Group
from lockstep.model.errors import ModelError
from lockstep.model.families import FAMILIES
from lockstep.model.kernels.reference.ops import TorchKernels
from lockstep.model.loading import shard_file
from lockstep.model.loading.build import BuildOptions
from lockstep.model.loading.checkpoint import INDEX_FILE, Checkpoint
from lockstep.model.loading.config import read_config
from lockstep.model.loading.contents import BlockHashes
from lockstep.model.loading.loader import Loader
from lockstep.model.loading.shard_selection import shards_read
from tests.support import checkpoints
from tests.support.hub import quantised, tensors_of

USUAL_FAMILIES = ("deepseek_v4", "gpt_oss", "llama")


def as_bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8).tolist()


@pytest.mark.parametrize("padding", [0, 1])
def test_every_type_and_shape_is_read_as_the_library_reads_it(tmp_path, padding):
    shapes, path = [(), (5,), (3, 2, 4), (0, 4)], tmp_path / "model.safetensors"
    tensors = {
        f"{name}.{shape}": (torch.rand(shape) * 100).to(dtype)
        for name, dtype in shard_file.DTYPES.items()
        for shape in shapes
    }
    save_file(tensors, path, {"format": "pt"})
    expected = {name: tensor.clone() for name, tensor in load_file(path).items()}
    # With a longer header, no tensor is aligned.
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end] + b" " * padding
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])

    checkpoint = Checkpoint(tmp_path)
    for name, whole in expected.items():
        for part in [slice(None), slice(1, 3), 2] if whole.numel() > 1 else [slice(None)]:
            found = checkpoint.read(name, tuple(whole.shape), part, tuple(shard_file.DTYPES))
            wanted = whole[part] if whole.ndim else whole
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            assert as_bytes(found) == as_bytes(wanted)
            assert found.data_ptr() % found.itemsize == 0


def test_a_header_is_parsed_once_and_a_tensor_outlives_its_file(tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    save_file({"a": torch.ones(4096)}, path)
    checkpoint = Checkpoint(tmp_path)
    monkeypatch.delattr(shard_file, "_check_offsets")
    tensor = checkpoint.read("a", (4096,))
    os.truncate(path, 100)  # As `cp` does first. A mapped file would now end the process.
    assert tensor.sum() == 4096
    with pytest.raises(ModelError, match="missing, truncated or damaged"):
        checkpoint.read("a", (4096,))


def test_a_header_is_read_or_refused_while_its_file_is_copied_over(tmp_path):
    path, done = tmp_path / "model.safetensors", threading.Event()
    save_file({f"tensor {number}": torch.ones(4) for number in range(2000)}, path)
    data = path.read_bytes()

    def copy_over_and_over():
        while not done.wait(0.001):
            path.write_bytes(data)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(copy_over_and_over)
        try:
            for _ in range(200):
                with contextlib.suppress(ModelError):
                    assert len(shard_file.read_header(path).tensors) == 2000
        finally:
            done.set()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"[0,8]", b"[0,4]", "offsets of a"),
        (b"[8,12]", b"[4, 8]", "offsets of b"),
        (b'"shape":[2]', b'"shape":[3]', "offsets of a"),
        (b'"shape"', b'"shake"', "shape"),
        (b'{"a"', b'{"\xff"', "UTF-8"),
        (b"\0\0\0\0{", b"\0\0\0\1{", "do not begin with a header"),
        (b"\0\0\x80?", b"\0\0\x80", "12 bytes, and it holds 11"),
        (b"\0\0\x80?", b"\0\0\x80??", "12 bytes, and it holds 13"),
    ],
)
def test_a_header_that_safetensors_refuses_is_refused(tmp_path, old, new, cause):
    path = tmp_path / "model.safetensors"
    save_file({"a": torch.zeros(2), "b": torch.ones(1)}, path)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(SafetensorError):
        safe_open(path, "pt")
    with pytest.raises(ModelError, match=f"truncated or damaged .*{cause}"):
        Checkpoint(tmp_path)


def test_the_index_may_name_model_safetensors_and_chooses_between_two_copies(tmp_path):
    save_file({"a": torch.ones(1), "b": torch.ones(1)}, tmp_path / "model.safetensors")
    save_file({"a": torch.zeros(1), "b": torch.zeros(1)}, tmp_path / "mtp.safetensors")
    index = {"a": "./model.safetensors", "b": "mtp.safetensors"}
    (tmp_path / INDEX_FILE).write_text(json.dumps({"weight_map": index}))
    assert [Checkpoint(tmp_path).read(name, (1,)).item() for name in "ab"] == [1, 0]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=[] if family in USUAL_FAMILIES else pytest.mark.slow)
        for family in checkpoints.FAMILIES
    ],
)
def test_the_shards_chosen_from_the_index_are_those_that_a_load_reads(family, tmp_path):
    """Each tensor is said to have a shard of its own, so none is there by luck."""
    folder = checkpoints.build(family, tmp_path / "model")
    if family in ("deepseek_v3", "deepseek_v4"):
        folder, _ = quantised(folder, tmp_path, 32)
    config, options = read_config(folder, 2), BuildOptions("auto")
    torch.manual_seed(0)
    loads = torch.randint(100, (config.num_hidden_layers + 1, config.num_experts)).tolist()
    checkpoint, read = Checkpoint(folder, FAMILIES[config.model_type].aliases), set()
    stored_names, real_read = checkpoint.all_except(set()), checkpoint.read

    def spy(name, *arguments, **more):
        read.add(stored_names[name])
        return real_read(name, *arguments, **more)

    checkpoint.read = spy
    ops = TorchKernels(torch.device("cpu"), torch.float32)
    options.build(Loader(checkpoint, config, ops, Group(1, 2), expert_loads=iter(loads)), None)

    index = {"weight_map": {name: name for name in tensors_of(folder)}}
    (tmp_path / INDEX_FILE).write_text(json.dumps(index))
    assert set(shards_read(tmp_path, config, options, 1, 2, loads)) == read


def test_a_shard_may_be_larger_than_the_hosts_memory(tmp_path):
    size = 4 * psutil.virtual_memory().total
    header = {
        "hole": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]},
        "last": {"dtype": "F32", "shape": [2], "data_offsets": [size, size + 8]},
    }
    text = json.dumps(header).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.seek(size, os.SEEK_CUR)  # The hole takes no room on the disk.
        file.write(torch.tensor([1.0, 2.0]).numpy().tobytes())
    assert Checkpoint(tmp_path).read("last", (2,)).tolist() == [1.0, 2.0]


def contents_of(folder, *parts):
    """Return the hash of the tensor "a", of which each rank reads one part."""
    messages = []
    for part in parts:
        (checkpoint := Checkpoint(folder)).read("a", (700, 1024), part)
        messages.append(checkpoint.hashes.encode())
    return BlockHashes.combine(messages)["a"]


def test_a_tensors_hash_depends_on_every_value_and_not_on_how_ranks_share_it(tmp_path):
    tensor, found = torch.randn(700, 1024), set()
    for row in (0, 255, 256, 699):
        tensor[row, -1] += 1
        save_file({"a": tensor}, tmp_path / "model.safetensors")
        whole = contents_of(tmp_path, slice(None))
        assert whole == contents_of(tmp_path, slice(0, 233), slice(233, 467), slice(467, 700))
        found.add(whole)
    assert len(found) == 4


def test_ranks_that_have_read_other_contents_are_told_so(tmp_path):
    messages = []
    for value in (0.0, 1.0):
        save_file({"a": torch.full([4], value)}, tmp_path / "model.safetensors")
        (checkpoint := Checkpoint(tmp_path)).read("a", (4,))
        messages.append(checkpoint.hashes.encode())
    with pytest.raises(ModelError, match="Rank 1 has read other contents of a"):
        BlockHashes.combine(messages)
