"""Writes a trainer's tensors to the file from which the ranks on its host will load them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from lockstep.api.tensor_names import StoredTensors
from lockstep.model.errors import ModelError
from lockstep.model.loading.shard_file import as_bytes, encode_header, headers_for


@contextlib.contextmanager
def staged(tensors: StoredTensors, path: Path) -> Iterator[None]:
    """Write the file, for the block to hand to the server, which then owns it."""
    try:
        headers = headers_for(tensors.specs())
    except ModelError as error:
        raise ValueError(str(error)) from None
    with _removed_after(BaseException, path):
        path.parent.mkdir(0o700, exist_ok=True)
        with path.open("wb") as file:
            file.write(encode_header(headers))
            file.writelines(map(as_bytes, tensors))
    with _removed_after(Exception, path):  # After Ctrl-C, the server still loads it.
        yield


@contextlib.contextmanager
def _removed_after(error: type[BaseException], path: Path) -> Iterator[None]:
    try:
        yield
    except error:
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # A server that has gone cannot remove its folder.
            path.parent.rmdir()
        raise
