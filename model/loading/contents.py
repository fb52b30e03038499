"""Knows weights by their contents, from hashes of the very bytes that the ranks load.

A tensor is hashed in blocks of rows. Their bounds depend on its shape alone, so the result is the
same however ranks share the tensor, and however files share the checkpoint.
"""

from array import array
from collections.abc import Iterable

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from lockstep.model.errors import ModelError
from lockstep.model.loading.shard_file import TensorHeader

BLOCK_BYTES = 1 << 20


def rows_per_block(header: TensorHeader) -> int:
    return max(BLOCK_BYTES // max(header.row_bytes, 1), 1)


class BlockHashes:
    """For each tensor that has been read, a hash of each block, or 0 where it has not been."""

    def __init__(self) -> None:
        self._by_tensor: dict[str, array[int]] = {}

    def add(self, name: str, header: TensorHeader, first_row: int, data: memoryview) -> None:
        """Hash whole blocks, which begin at `first_row`."""
        rows = rows_per_block(header)
        size = max(rows * header.row_bytes, 1)
        seed = xxh3_64_intdigest(f"{header.dtype}{header.shape}".encode())
        if name not in self._by_tensor:
            self._by_tensor[name] = array("Q", [0]) * -(-header.rows // rows)
        hashes = self._by_tensor[name]
        for block, start in enumerate(range(0, len(data), size), first_row // rows):
            found = xxh3_64_intdigest(data[start : start + size], seed)
            if hashes[block] not in (0, found):
                raise ModelError(f"{name} was changed in its file while the weights were loading.")
            hashes[block] = found

    def encode(self) -> bytes:
        return msgspec.msgpack.encode({name: bytes(each) for name, each in self._by_tensor.items()})

    @staticmethod
    def combine(by_rank: Iterable[bytes]) -> dict[str, int]:
        """Return a hash of each tensor, from every rank's `encode`."""
        whole: dict[str, np.ndarray] = {}
        for rank, message in enumerate(by_rank):
            for name, data in msgspec.msgpack.decode(message, type=dict[str, bytes]).items():
                hashes = np.frombuffer(data, np.uint64)
                known = whole.setdefault(name, hashes)
                if known is hashes:
                    continue
                if len(known) != len(hashes) or (known != hashes)[(known > 0) & (hashes > 0)].any():
                    raise ModelError(
                        f"Rank {rank} has read other contents of {name} than a rank before it. "
                        "The hosts' files differ, or were changed while they were loading."
                    )
                whole[name] = known | hashes
        return {name: xxh3_64_intdigest(each.data) for name, each in whole.items()}
