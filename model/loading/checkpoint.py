"""Reads tensors from a folder of safetensors files."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from model.errors import ModelError
from model.loading.finite import value_fault
from model.quantization.formats import FLOATS, FP8

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
IDENTITY_SAMPLES = 64
IDENTITY_SAMPLE_BYTES = 4096
INTEGERS = ("I64", "I32")  # As safetensors headers name them.

# Pairs of a regular expression and its replacement. Each is applied in turn to every stored name.
Aliases = Iterable[tuple[str, str]]


class StoredTensor(NamedTuple):
    """What a file's header says of a tensor."""

    path: Path
    name: str  # Before any alias is applied.
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    """A model's tensors by name. Opening it reads only the files' headers."""

    has_values = True  # False in a dry run, whose tensors have only shapes.

    def __init__(self, folder: Path, aliases: Aliases = ()) -> None:
        self.folder = folder
        self._files = _weight_files(folder)
        self._tensors: dict[str, StoredTensor] = {}
        for path in self._files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (it is not iterable)
                        header = file.get_slice(name)
                        shape = tuple(header.get_shape())
                        stored = StoredTensor(path, name, shape, header.get_dtype())
                        self._tensors[apply_aliases(name, aliases)] = stored
            except (SafetensorError, OSError) as error:
                raise ModelError(
                    f"{path} is missing, truncated or damaged ({error}). Fetch it again."
                ) from None

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def dtype_of(self, name: str) -> str | None:
        """Return the tensor's type as its header names it, or None if there is no such tensor."""
        return self._tensors[name].dtype if name in self._tensors else None

    def all_except(self, names: set[str]) -> dict[str, str]:
        """Return the tensors that are not among `names`, each with its name in the files."""
        return {name: each.name for name, each in self._tensors.items() if name not in names}

    def check(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
        """Check that the tensor is there, with that shape and one of those types."""
        if not (stored := self._tensors.get(name)):
            raise ModelError(f"The checkpoint in {self.folder} has no tensor {name}.")
        if stored.dtype not in dtypes:
            raise ModelError(
                f"{stored.name} is {stored.dtype}, but must be {' or '.join(dtypes)}: it is "
                "quantised or stored in a way that is not supported."
            )
        if stored.shape != shape:
            raise ModelError(
                f"{stored.name} has shape {list(stored.shape)}, but config.json implies "
                f"{list(shape)}."
            )

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        part: int | slice = slice(None),
        dtypes: tuple[str, ...] = FLOATS,
    ) -> Tensor:
        """Check a tensor, and read `part` of its first dimension and nothing else of the file.

        Floats must be finite. Scales are bytes in some formats, so their readers check those.

        The file is mapped only while the result lives. One mapping kept for the whole load would
        leave every page that was read resident, beside its packed copy.
        """
        self.check(name, shape, dtypes)
        stored = self._tensors[name]
        with safe_open(stored.path, "pt") as file:
            tensor: Tensor = file.get_slice(stored.name)[part]
        if stored.dtype in FLOATS + FP8.stored_values and (fault := value_fault(tensor)):
            raise self.damaged(name, fault)
        return tensor

    def damaged(self, name: str, fault: str) -> ModelError:
        """Return the error for a tensor that holds the value that `fault` describes."""
        stored = self._tensors[name]
        return ModelError(
            f"{stored.name} in {stored.path} holds {fault}. The checkpoint is damaged: fetch or "
            "convert it again."
        )

    def identity(self) -> str:
        """Hash the config and samples from all over each file, to tell checkpoints apart."""
        digest = hashlib.sha256((self.folder / "config.json").read_bytes())
        for path in self._files:
            size = path.stat().st_size
            with path.open("rb") as file:
                for sample in range(IDENTITY_SAMPLES):
                    file.seek(size * sample // IDENTITY_SAMPLES)
                    digest.update(file.read(IDENTITY_SAMPLE_BYTES))
        return digest.hexdigest()[:16]


def apply_aliases(name: str, aliases: Aliases) -> str:
    for pattern, replacement in aliases:
        name = re.sub(pattern, replacement, name)
    return name


def read_index(folder: Path) -> dict[str, Path]:
    """Return each tensor's file, or nothing if the checkpoint has no index."""
    index = folder / INDEX_FILE
    if not index.exists():
        return {}
    try:
        files = json.loads(index.read_bytes())["weight_map"]
        return {name: folder / file for name, file in files.items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"{index} is not a valid index ({error!r}).") from None


def has_weights(folder: Path) -> bool:
    """Return whether all of the checkpoint's weight files are in the folder."""
    if (folder / SINGLE_FILE).exists():
        return True
    shards = set(read_index(folder).values())
    return bool(shards) and all(shard.exists() for shard in shards)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (shards := read_index(folder)):
        raise ModelError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}.")
    return sorted(set(shards.values()))
