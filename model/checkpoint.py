"""Tensors in a folder of safetensors files."""

import hashlib
import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from model.errors import ModelError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SAMPLES = 64
SAMPLE_BYTES = 4096


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files = _weight_files(folder)
        self._tensors: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for path in self._files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (it is not iterable)
                        self._tensors[name] = (path, tuple(file.get_slice(name).get_shape()))
            except (SafetensorError, OSError) as error:
                raise ModelError(
                    f"{path} is missing, truncated or damaged ({error}). Fetch it again."
                ) from None

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def locate(self, name: str, shape: tuple[int, ...]) -> Path:
        """The file that holds the tensor, if it is there and has that shape."""
        if name not in self._tensors:
            raise ModelError(f"The checkpoint in {self.folder} has no tensor {name}.")
        path, found = self._tensors[name]
        if found != shape:
            raise ModelError(
                f"{name} has shape {list(found)}, but config.json implies {list(shape)}."
            )
        return path

    def read(self, name: str, shape: tuple[int, ...], part: int | slice = slice(None)) -> Tensor:
        """`part` of the first dimension; no other part of the file is read.

        The file is mapped only while the result lives. One mapping kept for the whole load would
        leave every page that was read resident, beside its packed copy.
        """
        with safe_open(self.locate(name, shape), "pt") as file:
            tensor: Tensor = file.get_slice(name)[part]
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise ModelError(f"{name} is {tensor.dtype}: quantised weights are not supported.")
        return tensor

    def identity(self) -> str:
        """Tells checkpoints apart by their config and samples from all over each file."""
        digest = hashlib.sha256((self.folder / "config.json").read_bytes())
        for path in self._files:
            size = path.stat().st_size
            with path.open("rb") as file:
                for sample in range(SAMPLES):
                    file.seek(size * sample // SAMPLES)
                    digest.update(file.read(SAMPLE_BYTES))
        return digest.hexdigest()[:16]


def read_index(folder: Path) -> dict[str, Path]:
    """Each tensor's file, if the checkpoint is in shards."""
    index = folder / INDEX
    if not index.exists():
        return {}
    try:
        files = json.loads(index.read_bytes())["weight_map"]
        return {name: folder / file for name, file in files.items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"{index} is not a valid index ({error!r}).") from None


def has_weights(folder: Path) -> bool:
    if (folder / SINGLE).exists():
        return True
    shards = set(read_index(folder).values())
    return bool(shards) and all(shard.exists() for shard in shards)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (shards := read_index(folder)):
        raise ModelError(f"{folder} has neither {SINGLE} nor {INDEX}.")
    return sorted(set(shards.values()))
