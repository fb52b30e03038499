"""Tensors in a folder of safetensors files."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model.errors import ModelError
from model.quantization.formats import HostWeight, WeightFormat, powers_of_two

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SAMPLES = 64
SAMPLE_BYTES = 4096

# Types, as the files' headers name them.
FLOATS = ("BF16", "F16", "F32", "F64")
INTEGERS = ("I64", "I32")
FP8 = ("F8_E4M3",)
FP4_PAIRS = ("I8", "U8")
E8M0 = ("F8_E8M0", "U8")
FP4_BLOCK = (1, 32)

Aliases = Iterable[tuple[str, str]]  # Patterns in stored names, and what a family calls them.


class Stored(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    kind: str


class Checkpoint:
    def __init__(self, folder: Path, aliases: Aliases = ()) -> None:
        self.folder = folder
        self._files = _weight_files(folder)
        self._tensors: dict[str, Stored] = {}
        for path in self._files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (it is not iterable)
                        header = file.get_slice(name)
                        stored = Stored(path, name, tuple(header.get_shape()), header.get_dtype())
                        self._tensors[renamed(name, aliases)] = stored
            except (SafetensorError, OSError) as error:
                raise ModelError(
                    f"{path} is missing, truncated or damaged ({error}). Fetch it again."
                ) from None

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def kind(self, name: str) -> str | None:
        return self._tensors[name].kind if name in self._tensors else None

    def others(self, names: set[str]) -> dict[str, str]:
        """The tensors that are not among `names`, each with the name that it is stored under."""
        return {name: each.name for name, each in self._tensors.items() if name not in names}

    def locate(self, name: str, shape: tuple[int, ...], kinds: tuple[str, ...]) -> None:
        """Check that the tensor is there, with that shape and one of those types."""
        if not (stored := self._tensors.get(name)):
            raise ModelError(f"The checkpoint in {self.folder} has no tensor {name}.")
        if stored.kind not in kinds:
            raise ModelError(
                f"{stored.name} is {stored.kind}, but must be {' or '.join(kinds)}: it is "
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
        kinds: tuple[str, ...] = FLOATS,
    ) -> Tensor:
        """`part` of the first dimension; no other part of the file is read.

        The file is mapped only while the result lives. One mapping kept for the whole load would
        leave every page that was read resident, beside its packed copy.
        """
        self.locate(name, shape, kinds)
        stored = self._tensors[name]
        with safe_open(stored.path, "pt") as file:
            tensor: Tensor = file.get_slice(stored.name)[part]
        return tensor

    def weight(self, prefix: str, outputs: int, inputs: int, block: tuple[int, int]) -> HostWeight:
        """A matrix, which may be FP8 with a scale for each `block`, or FP4."""
        name, kind = f"{prefix}.weight", self.kind(f"{prefix}.weight")
        short = f"{prefix}.scale"
        scale = short if short in self else f"{prefix}.weight_scale_inv"
        if kind in FP8:
            bits, codes = 8, self.read(name, (outputs, inputs), kinds=FP8)
        elif kind in FP4_PAIRS and scale in self and inputs % FP4_BLOCK[1] == 0:
            bits, codes = 4, self.read(name, (outputs, inputs // 2), kinds=FP4_PAIRS)
            block = FP4_BLOCK
        else:
            return HostWeight.plain(self.read(name, (outputs, inputs)))
        grid = (-(-outputs // block[0]), -(-inputs // block[1]))
        scales = self.read(scale, grid, kinds=E8M0 + FLOATS if bits == 8 else E8M0)
        return self._coded(codes, scales, block[0], WeightFormat(bits, block[1]))

    def _coded(self, codes: Tensor, scales: Tensor, rows: int, form: WeightFormat) -> HostWeight:
        """Each row of `scales` is for that many `rows` of codes."""
        if form.bits == 4:
            scales = scales.view(torch.uint8)
        elif scales.itemsize == 1:
            scales = powers_of_two(scales)
        return HostWeight.quantized(codes, scales.repeat_interleave(rows, 0)[: len(codes)], form)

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


def renamed(name: str, aliases: Aliases) -> str:
    for pattern, replacement in aliases:
        name = re.sub(pattern, replacement, name)
    return name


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
