"""Reads tensors from a folder of safetensors files, which need not hold all of the shards."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from torch import Tensor

from lockstep.model.errors import ModelError
from lockstep.model.loading.finite import value_fault
from lockstep.model.loading.shard_file import (
    ShardHeader,
    TensorHeader,
    map_tensor,
    read_header,
    sample_digest,
)
from lockstep.model.quantization.formats import FLOATS, FP8

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
INTEGERS = ("I64", "I32")  # As safetensors headers name them.

# Pairs of a regular expression and its replacement. Each is applied in turn to every stored name.
Aliases = Iterable[tuple[str, str]]


class MissingShardError(ModelError):
    """A shard that the index names is needed, and is not in the folder."""

    def __init__(self, folder: Path, shards: list[str]) -> None:
        others = f" and {len(shards) - 1} more of its shards" if len(shards) > 1 else ""
        super().__init__(f"The checkpoint in {folder} lacks {shards[0]}{others}. Fetch it again.")


class StoredTensor(NamedTuple):
    """Where a tensor is."""

    shard: str  # The file's path within the checkpoint's folder.
    name: str  # Before any alias is applied.


class Checkpoint:
    """A model's tensors by name. Opening it reads only the index and the files' headers.

    Of a shard that is not in the folder it knows only the tensors' names, until `add_headers`
    gives it their shapes and types too.
    """

    has_values = True  # False in a dry run, whose tensors have only shapes.

    def __init__(self, folder: Path, aliases: Aliases = ()) -> None:
        self.folder = folder
        self._index = read_index(folder)
        shards = sorted(set(self._index.values())) or [SINGLE_FILE]
        if not self._index and not (folder / SINGLE_FILE).exists():
            raise ModelError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}.")
        self._aliases = tuple(aliases)
        self.headers: dict[str, ShardHeader] = {}
        self._tensors: dict[str, StoredTensor] = {}
        self.add_headers(
            {shard: read_header(folder / shard) for shard in shards if (folder / shard).exists()}
        )

    def add_headers(self, headers: dict[str, ShardHeader]) -> None:
        """Learn the headers of more shards, which need not be in the folder."""
        self.headers = dict(sorted((self.headers | headers).items()))
        # A header overrules the index, but the index chooses between two that have one tensor.
        shards = {name: shard for name, shard in self._index.items() if shard not in self.headers}
        for shard, header in self.headers.items():
            for name in header.tensors:
                if name not in shards or self._index.get(name) == shard:
                    shards[name] = shard
        self._tensors = {
            apply_aliases(name, self._aliases): StoredTensor(shard, name)
            for name, shard in shards.items()
        }

    def overlay(self, path: Path, tied: tuple[str, ...] = ()) -> None:
        """Let a file's tensors replace those of the same names. Call it after any `add_headers`.

        The `tied` names are one tensor, of which the file and the checkpoint may each have either.
        """
        self.headers[str(path)] = header = read_header(path)
        new = {
            apply_aliases(name, self._aliases): StoredTensor(str(path), name)
            for name in header.tensors
        }
        if given := {name: new.pop(name) for name in tied if name in new}:
            either = next(iter(given.values()))
            new |= {name: given.get(name, either) for name in tied if name in self}
        if unknown := [stored.name for name, stored in new.items() if name not in self]:
            raise ModelError(
                f"The checkpoint has no tensor {unknown[0]}. Send tensors under the names that "
                "they have in its safetensors files."
            )
        self._tensors |= new

    @property
    def used_shards(self) -> set[str]:
        return {stored.shard for stored in self._tensors.values()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def holds(self, name: str) -> bool:
        """Return whether the values of one of the checkpoint's tensors are on this host."""
        return (self.folder / self._tensors[name].shard).exists()

    def dtype_of(self, name: str) -> str | None:
        """Return the tensor's type as its header names it, or None if there is no such tensor."""
        return self._header_of(self._tensors[name]).dtype if name in self._tensors else None

    def all_except(self, names: set[str]) -> dict[str, str]:
        """Return the tensors that are not among `names`, each with its name in the files."""
        return {name: each.name for name, each in self._tensors.items() if name not in names}

    def check(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
        """Check that the tensor is there, with that shape and one of those types."""
        if not (stored := self._tensors.get(name)):
            raise ModelError(f"The checkpoint in {self.folder} has no tensor {name}.")
        header = self._header_of(stored)
        if header.dtype not in dtypes:
            raise ModelError(
                f"{stored.name} is {header.dtype}, but must be {' or '.join(dtypes)}: it is "
                "quantised or stored in a way that is not supported."
            )
        if header.shape != shape:
            raise ModelError(
                f"{stored.name} has shape {list(header.shape)}, but config.json implies "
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
        shard, stored_name = self._tensors[name]
        tensor = map_tensor(self.folder / shard, self.headers[shard], stored_name, part)
        if self.dtype_of(name) in FLOATS + FP8.stored_values and (fault := value_fault(tensor)):
            raise self.damaged(name, fault)
        return tensor

    def damaged(self, name: str, fault: str) -> ModelError:
        """Return the error for a tensor that holds the value that `fault` describes."""
        stored = self._tensors[name]
        return ModelError(
            f"{stored.name} in {self.folder / stored.shard} holds {fault}. The checkpoint is "
            "damaged: fetch or convert it again."
        )

    def identity(self) -> str:
        """Hash the config and the index, which a host has whichever shards it holds."""
        config = self.folder / "config.json"  # A trainer may save weights without one.
        digest = hashlib.sha256(config.read_bytes() if config.exists() else b"")
        digest.update(json.dumps(self._index, sort_keys=True).encode())
        return digest.hexdigest()[:16]

    def shard_digests(self) -> dict[str, str]:
        """Return a hash of each shard that has been opened. Call it before `add_headers`."""
        shards = sorted(self.used_shards)
        return {each: sample_digest(self.folder / each) for each in shards if each in self.headers}

    def _header_of(self, stored: StoredTensor) -> TensorHeader:
        if stored.shard not in self.headers:
            raise MissingShardError(self.folder, [stored.shard])
        return self.headers[stored.shard].tensors[stored.name]


def apply_aliases(name: str, aliases: Aliases) -> str:
    for pattern, replacement in aliases:
        name = re.sub(pattern, replacement, name)
    return name


def read_index(folder: Path) -> dict[str, str]:
    """Return each tensor's shard, or nothing if the checkpoint has no index.

    An index that does not name a `model.safetensors` beside it is left over, and is ignored.
    """
    index = folder / INDEX_FILE
    if not index.exists():
        return {}
    try:
        shard_of: dict[str, str] = json.loads(index.read_bytes())["weight_map"]
        paths = {shard: PurePosixPath(shard) for shard in set(shard_of.values())}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(f"{index} is not a valid index ({error!r}).") from None
    for shard, path in paths.items():
        if path.is_absolute() or ".." in path.parts or not path.parts or set(shard) & set("\\\0"):
            raise ModelError(f"{index} names {shard!r}, which is not a file inside its folder.")
    shards = {shard: str(path) for shard, path in paths.items()}  # Without any leading "./".
    if SINGLE_FILE not in shards.values() and (folder / SINGLE_FILE).exists():
        return {}
    return {name: shards[shard] for name, shard in shard_of.items()}


def all_shards(folder: Path) -> list[str]:
    """List the files that hold the checkpoint's weights, whether or not they are in the folder."""
    return sorted(set(read_index(folder).values())) or [SINGLE_FILE]


def has_weights(folder: Path) -> bool:
    """Return whether all of the checkpoint's weight files are in the folder."""
    return all((folder / shard).exists() for shard in all_shards(folder))
