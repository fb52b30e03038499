"""Reads tensors from a folder of safetensors files, which need not hold all of the shards."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from torch import Tensor

from lockstep.model.errors import ModelError
from lockstep.model.loading.config_files import refuse_adapter
from lockstep.model.loading.contents import BlockHashes, rows_per_block
from lockstep.model.loading.finite import value_fault
from lockstep.model.loading.shard_file import (
    DTYPES,
    ShardHeader,
    TensorHeader,
    read_bytes,
    read_header,
    sample_digest,
)
from lockstep.model.quantization.formats import FLOATS, FP8

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
NUMBERED_SHARDS = "model-*-of-*.safetensors"
INTEGERS = ("I64", "I32")  # As safetensors headers name them.

# Pairs of a regular expression and its replacement. Each is applied in turn to every stored name.
Aliases = Iterable[tuple[str, str]]
# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing add to a name.
WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|module)\.")


class MissingShardError(ModelError):
    """A shard that the index names is needed, and is not in the folder."""

    def __init__(self, folder: Path, shards: list[str]) -> None:
        others = f" and {len(shards) - 1} more of its shards" if len(shards) > 1 else ""
        super().__init__(f"The checkpoint in {folder} lacks {shards[0]}{others}. Fetch it again.")


class StoredTensor(NamedTuple):
    """Where a tensor is."""

    shard: str  # The file's path within the checkpoint's folder.
    name: str  # Before any alias is applied.


class FileStamp(NamedTuple):
    size: int
    modified: int
    # This also moves with a new owner or mode, and no program can set it back.
    changed: int

    @classmethod
    def of(cls, path: Path) -> "FileStamp":
        try:
            status = path.stat()
        except OSError:
            return cls(-1, 0, 0)
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Checkpoint:
    """A model's tensors by name. Opening it reads only the index and the files' headers.

    Of a shard that is not in the folder it knows only the tensors' names, until `add_headers`
    gives it their shapes and types too.
    """

    has_values = True  # False in a dry run, whose tensors have only shapes.

    def __init__(
        self, folder: Path, aliases: Aliases = (), on_progress: Callable[[], None] = lambda: None
    ) -> None:
        """`on_progress` is called for each header, tensor and few megabytes that are read."""
        self.folder = folder
        self.hashes = BlockHashes()
        self.headers: dict[str, ShardHeader] = {}
        self._aliases = tuple(aliases)
        self._on_progress = on_progress
        self._stamps: dict[str, FileStamp] = {}  # From before each shard's header was read.
        self._shards_read: set[str] = set()
        self._tensors: dict[str, StoredTensor] = {}
        self._open_folder()

    def _open_folder(self) -> None:
        folder = self.folder
        refuse_adapter(folder)
        self._index = read_index(folder)
        shards = sorted(set(self._index.values())) or [SINGLE_FILE]
        if not self._index and not (folder / SINGLE_FILE).exists():
            raise ModelError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}.")
        self.add_headers({each: self._open(each) for each in shards if (folder / each).exists()})

    def _open(self, shard: str) -> ShardHeader:
        self._on_progress()
        self._stamps[shard] = FileStamp.of(self.folder / shard)
        return read_header(self.folder / shard)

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
        self.headers[str(path)] = header = self._open(str(path))
        new = {
            apply_aliases(name, self._aliases): StoredTensor(str(path), name)
            for name in header.tensors
        }
        if given := {name: new.pop(name) for name in tied if name in new}:
            either = next(iter(given.values()))
            new |= {name: given.get(name, either) for name in tied if name in self}
        self._check_known(new)
        self._tensors |= new

    def _check_known(self, new: dict[str, StoredTensor]) -> None:
        if unknown := [stored.name for name, stored in new.items() if name not in self]:
            raise ModelError(
                f"The checkpoint has no tensor {unknown[0]}. Send tensors under the names that "
                "they have in its safetensors files."
            )

    def shard_of(self, name: str) -> str:
        """Return a tensor's file. For one of an overlay, that is the whole path."""
        return self._tensors[name].shard

    def stamps(self) -> dict[Path, FileStamp]:
        """Return how the files that tensors have been read from were when they were opened."""
        return {self.folder / shard: self._stamps[shard] for shard in self._shards_read}

    def check_unchanged(self) -> None:
        """Raise unless what has been read is from one version of each file."""
        for path, before in self.stamps().items():
            now = FileStamp.of(path)
            if (now.size, now.modified) != (before.size, before.modified):
                raise ModelError(f"{path} was changed or removed while it was loading.")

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
        self._on_progress()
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
        """Check a tensor, and read `part` of its first dimension.

        Floats must be finite. Scales are bytes in some formats, so their readers check those.

        The rest of the blocks that `part` touches is read too, for their `hashes`.
        """
        self.check(name, shape, dtypes)
        stored = self._tensors[name]
        header = self._header_of(stored)
        rows = range(header.rows)[part if shape else 0]
        start, stop = (rows, rows + 1) if isinstance(rows, int) else (rows.start, rows.stop)
        block = rows_per_block(header)
        first, last = start - start % block, min(stop + -stop % block, header.rows)
        offset = self.headers[stored.shard].data_start + header.data_offsets[0]
        data = read_bytes(
            self.folder / stored.shard,
            offset + first * header.row_bytes,
            (last - first) * header.row_bytes,
            self._on_progress,
        )
        self._shards_read.add(stored.shard)
        self.hashes.add(name, header, first, data.numpy().data)
        blocks = data.view(DTYPES[header.dtype]).view(last - first, *shape[1:])
        tensor = blocks[
            start - first if isinstance(rows, int) else slice(start - first, stop - first)
        ]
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
        """Hash the index, which a host has whichever shards it holds."""
        return hashlib.sha256(json.dumps(self._index, sort_keys=True).encode()).hexdigest()[:16]

    def shard_digests(self) -> dict[str, str]:
        """Return a hash of each shard that has been opened. Call it before `add_headers`."""
        shards = sorted({stored.shard for stored in self._tensors.values()})
        return {each: sample_digest(self.folder / each) for each in shards if each in self.headers}

    def _header_of(self, stored: StoredTensor) -> TensorHeader:
        if stored.shard not in self.headers:
            raise MissingShardError(self.folder, [stored.shard])
        return self.headers[stored.shard].tensors[stored.name]


class OverlaysOnly(Checkpoint):
    """A checkpoint without a folder, which is whole once overlays have given it all of `names`."""

    def __init__(
        self, names: Iterable[str], aliases: Aliases, on_progress: Callable[[], None]
    ) -> None:
        super().__init__(Path("/"), aliases, on_progress)
        self._tensors = {name: StoredTensor("", name) for name in names}

    @property
    def missing(self) -> list[str]:
        return [name for name, stored in self._tensors.items() if not stored.shard]

    def _open_folder(self) -> None:
        self._index = {}

    def _check_known(self, new: dict[str, StoredTensor]) -> None:
        """Others may be ones that are never loaded. The dry run refuses any that are not."""


def apply_aliases(name: str, aliases: Aliases) -> str:
    name = WRAPPERS.sub("", name)
    for pattern, replacement in aliases:
        name = re.sub(pattern, replacement, name)
    return name


def read_index(folder: Path) -> dict[str, str]:
    """Return each tensor's shard, or nothing if the checkpoint has no index.

    Beside a `model.safetensors`, an index none of whose shards are there is left over.
    """
    shard_of = _parse_index(folder / INDEX_FILE) if (folder / INDEX_FILE).is_file() else {}
    if SINGLE_FILE in shard_of.values() or not (folder / SINGLE_FILE).exists():
        return shard_of
    others = {*shard_of.values(), *(path.name for path in folder.glob(NUMBERED_SHARDS))}
    if present := sorted(shard for shard in others if (folder / shard).exists()):
        listed = f", which {INDEX_FILE} names" if present[0] in shard_of.values() else ""
        raise ModelError(
            f"{folder} holds two checkpoints: {SINGLE_FILE}, and shards such as {present[0]}"
            f"{listed}. Remove the one that is left over."
        )
    return {}


def _parse_index(index: Path) -> dict[str, str]:
    try:
        shard_of: dict[str, str] = json.loads(index.read_bytes())["weight_map"]
        paths = {shard: PurePosixPath(shard) for shard in set(shard_of.values())}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(f"{index} is not a valid index ({error!r}).") from None
    for shard, path in paths.items():
        if path.is_absolute() or ".." in path.parts or not path.parts or set(shard) & set("\\\0"):
            raise ModelError(f"{index} names {shard!r}, which is not a file inside its folder.")
    shards = {shard: str(path) for shard, path in paths.items()}  # Without any leading "./".
    return {name: shards[shard] for name, shard in shard_of.items()}


def all_shards(folder: Path) -> list[str]:
    """List the files that hold the checkpoint's weights, whether or not they are in the folder."""
    return sorted(set(read_index(folder).values())) or [SINGLE_FILE]


def has_weights(folder: Path) -> bool:
    """Return whether all of the checkpoint's weight files are in the folder."""
    return all((folder / shard).exists() for shard in all_shards(folder))
