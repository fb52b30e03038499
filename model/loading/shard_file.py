"""Reads one safetensors file: its header once, and then any tensor by its offsets.

The safetensors library parses the header whenever it opens a file, which takes 50 ms if there are
40,000 tensors. It also maps the file, so that one which is cut short meanwhile ends the process.
"""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from lockstep.model.errors import ModelError

LENGTH_BYTES = 8  # A file starts with its header's length.
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
READ_BYTES = 16 << 20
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
# By torch's name for a type, that of safetensors.
STORED_TYPES = {str(dtype).removeprefix("torch."): name for name, dtype in DTYPES.items()}


class TensorHeader(msgspec.Struct, frozen=True, gc=False):
    """What a file's header says of a tensor."""

    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    data_offsets: tuple[int, int]  # Its start and end, in the data that follows the header.

    @property
    def rows(self) -> int:
        """The length of its first dimension. A scalar is one row."""
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        start, end = self.data_offsets
        return (end - start) // max(self.rows, 1)


class ShardHeader(msgspec.Struct, frozen=True):
    data_start: int
    tensors: dict[str, TensorHeader]


def read_header(path: Path) -> ShardHeader:
    """Read a file's header, and check it against the file's size."""
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise _unreadable(path, "it is not a regular file")
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            length = int.from_bytes(file.read(LENGTH_BYTES), "little")
            if length > min(size - LENGTH_BYTES, MAX_HEADER_BYTES):
                raise ValueError(f"its {size:,} bytes do not begin with a header")
            entries = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        decode = msgspec.json.Decoder(TensorHeader).decode
        tensors = {name: decode(raw) for name, raw in entries.items()}
        _check_offsets(tensors, size - LENGTH_BYTES - length)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise _unreadable(path, error) from None
    return ShardHeader(LENGTH_BYTES + length, tensors)


def _check_offsets(tensors: dict[str, TensorHeader], data_bytes: int) -> None:
    """Raise ValueError unless the tensors fill the file's data, each with its shape's bytes."""
    filled = 0
    for name, header in sorted(tensors.items(), key=lambda item: item[1].data_offsets):
        start, end = header.data_offsets
        dtype = DTYPES.get(header.dtype)  # Any other is refused when its tensor is asked for.
        needed = math.prod(header.shape) * dtype.itemsize if dtype else abs(end - start)
        if (start, end) != (filled, filled + needed):
            raise ValueError(f"the offsets of {name} do not fit")
        filled = end
    if filled != data_bytes:
        raise ValueError(f"its tensors have {filled:,} bytes, and it holds {data_bytes:,}")


def headers_for(tensors: Iterable[tuple[str, str, Sequence[int]]]) -> dict[str, TensorHeader]:
    """Lay tensors end to end. Each is given by its name, torch's name for its type, and a shape."""
    headers, start = {}, 0
    for name, type_name, shape in tensors:
        if (dtype := STORED_TYPES.get(type_name.removeprefix("torch."))) is None:
            raise ModelError(f"{name} has the unknown type {type_name!r}.")
        end = start + math.prod(shape) * DTYPES[dtype].itemsize
        headers[name], start = TensorHeader(dtype, tuple(shape), (start, end)), end
    return headers


def as_bytes(tensor: Tensor) -> memoryview:
    """Return a tensor's values as a file holds them."""
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def encode_header(tensors: dict[str, TensorHeader]) -> bytes:
    """Return the start of a file whose tensors are then written one by one, as they arrive."""
    text = msgspec.json.encode(tensors)
    text += b" " * (-len(text) % LENGTH_BYTES)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def read_bytes(path: Path, start: int, size: int, on_progress: Callable[[], None]) -> Tensor:
    """Copy part of a file into a new tensor of bytes."""
    data = torch.empty(size, dtype=torch.uint8)
    rest = data.numpy().data
    try:
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            while rest:
                if not (count := file.readinto(rest[:READ_BYTES])):
                    raise _unreadable(path, "it has shrunk since its header was read")
                rest = rest[count:]
                on_progress()
    except OSError as error:
        raise _unreadable(path, error) from None
    return data


def sample_digest(path: Path) -> str:
    """Hash samples from all over a file, to tell it from another without reading it whole."""
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        for sample in range(DIGEST_SAMPLES):
            file.seek(size * sample // DIGEST_SAMPLES)
            digest.update(file.read(DIGEST_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def _unreadable(path: Path, error: Exception | str) -> ModelError:
    return ModelError(f"{path} is missing, truncated or damaged ({error}). Fetch it again.")
