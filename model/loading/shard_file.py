"""Reads one safetensors file: its header once, and then any tensor by its offsets.

The safetensors library parses the header whenever it opens a file, which takes 50 ms if there are
40,000 tensors. A file that it keeps open keeps every page that was read resident.
"""

import hashlib
import mmap
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lockstep.model.errors import ModelError

LENGTH_BYTES = 8  # A file starts with its header's length.
DIGEST_SAMPLES = 64
DIGEST_SAMPLE_BYTES = 4096
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class TensorHeader(msgspec.Struct, frozen=True, gc=False):
    """What a file's header says of a tensor."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]  # Its start and end, in the data that follows the header.


class ShardHeader(msgspec.Struct, frozen=True):
    data_start: int
    tensors: dict[str, TensorHeader]


def read_header(path: Path) -> ShardHeader:
    """Read a file's header, after the library has checked it against the file's size."""
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(LENGTH_BYTES), "little")
            entries = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
    except (SafetensorError, OSError) as error:
        raise _unreadable(path, error) from None
    entries.pop("__metadata__", None)
    decode = msgspec.json.Decoder(TensorHeader).decode
    return ShardHeader(LENGTH_BYTES + length, {name: decode(raw) for name, raw in entries.items()})


def encode_header(tensors: dict[str, TensorHeader]) -> bytes:
    """Return the start of a file whose tensors are then written one by one, as they arrive."""
    text = msgspec.json.encode(tensors)
    text += b" " * (-len(text) % LENGTH_BYTES)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def map_tensor(path: Path, header: ShardHeader, name: str, part: int | slice) -> Tensor:
    """Return `part` of a tensor's first dimension, or all of a scalar.

    The file is mapped only while the result lives, and only the pages that are used are read.
    """
    tensor = header.tensors[name]
    dtype = DTYPES[tensor.dtype]
    start, end = (header.data_start + offset for offset in tensor.data_offsets)
    # A private mapping of the whole file would be refused if that is larger than the host's memory.
    skipped = start % mmap.ALLOCATIONGRANULARITY
    try:
        with path.open("rb") as file:
            size, offset = end - start + skipped, start - skipped
            mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=offset)
    except (OSError, ValueError) as error:  # It has gone or shrunk since its header was read.
        raise _unreadable(path, error) from None
    data = torch.frombuffer(mapping, dtype=torch.uint8)[skipped:]
    values = data.view(*tensor.shape, dtype.itemsize)
    if tensor.shape:
        values = values[part]
    if start % dtype.itemsize:  # The format does not promise that a tensor is aligned.
        values = values.clone()
    return values.view(dtype).squeeze(-1)


def sample_digest(path: Path) -> str:
    """Hash samples from all over a file, to tell it from another without reading it whole."""
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        for sample in range(DIGEST_SAMPLES):
            file.seek(size * sample // DIGEST_SAMPLES)
            digest.update(file.read(DIGEST_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def _unreadable(path: Path, error: Exception) -> ModelError:
    return ModelError(f"{path} is missing, truncated or damaged ({error}). Fetch it again.")
