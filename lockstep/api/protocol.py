"""The messages between `LLM` and the front end. Each is one line of JSON."""

import base64
import io
from typing import Any

import msgspec
import numpy as np

# A call is to one of these, or to a route of `--enable-weight-updates`.
READY, GENERATE, CANCEL = "ready", "generate", "cancel"
TENSORS, LOAD_STAGED = "tensors", "load staged"


class Call(msgspec.Struct):
    id: int  # For CANCEL, that of the call to cancel. Neither is answered.
    route: str
    body: msgspec.Raw


class Answer(msgspec.Struct):
    id: int
    status: int  # As in HTTP.
    body: msgspec.Raw  # For an error, its message.


class Limits(msgspec.Struct):
    """The answer to READY."""

    max_batch_size: int


class ServedTensors(msgspec.Struct):
    """The answer to TENSORS."""

    config: bytes  # The model's config.json.
    names: list[str]  # Of the tensors that the ranks have loaded.
    staging_file: str  # Where to write new ones, before calling LOAD_STAGED.


def encode(value: object) -> bytes:
    """Encode a value in which numbers and lists may be numpy's or torch's."""

    def to_builtin(other: Any) -> Any:
        if not hasattr(other, "tolist"):
            raise TypeError(f"Lockstep cannot take a {type(other).__name__} here.")
        return other.tolist()

    return msgspec.json.encode(value, enc_hook=to_builtin)


def decode_array(kind: type, text: str) -> np.ndarray:
    """Decode the base64 of a .npy file. It is a `dec_hook` for msgspec."""
    array: np.ndarray = np.load(io.BytesIO(base64.b64decode(text)))
    return array
