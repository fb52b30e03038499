"""The pool of KV cache blocks: reference counts, lookup by hash, and LRU eviction."""

import hashlib
import struct
from collections import OrderedDict
from itertools import takewhile


def root_hash(salt: str) -> bytes:
    """Return the parent of a sequence's first block.

    It uses another hash function than blocks do, so that no salt can pose as a prefix.
    """
    return hashlib.blake2s(salt.encode()).digest()


def hash_block(parent: bytes, tokens: list[int]) -> bytes:
    """Hash a block's tokens together with all before them.

    The hash is cryptographic, since a collision would give one user another's text.
    """
    return hashlib.sha256(parent + struct.pack(f"{len(tokens)}i", *tokens)).digest()


class BlockPool:
    """Each block is in use, or evictable (unused but still cached), or empty.

    Snapshots of recurrent state have a pool of the same kind.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        # A stack, so that memory which is resident already is used again first.
        self._empty = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._ref_counts = [0] * size
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def find(self, block_hash: bytes) -> int | None:
        return self._by_hash.get(block_hash)

    def find_run(self, block_hashes: list[bytes]) -> list[int]:
        """Return the blocks of these hashes, up to the first that is not cached."""
        cached = takewhile(self._by_hash.__contains__, block_hashes)
        return list(map(self._by_hash.__getitem__, cached))

    def is_shared(self, block: int) -> bool:
        return self._ref_counts[block] > 1

    def allocate(self, count: int, shared: list[int] | None = None) -> list[int] | None:
        """Take the cached blocks `shared` and `count` new ones, or return None and take nothing."""
        blocks = list(shared or ())
        if count + sum(block in self._evictable for block in blocks) > self.num_free:
            return None
        for block in blocks:
            self._evictable.pop(block, None)
        for _ in range(count):
            if not self._empty:
                self.invalidate([next(iter(self._evictable))])
            blocks.append(self._empty.pop())
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def free(self, blocks: list[int]) -> None:
        # In reverse, so that a prefix is evicted after the blocks that are useless without it.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hashes:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def cache(self, block: int, block_hash: bytes) -> None:
        """Let `find` return this block, unless another with the same contents is cached."""
        if block_hash not in self._by_hash:
            self._by_hash[block_hash] = block
            self._hashes[block] = block_hash

    def invalidate(self, blocks: list[int]) -> None:
        """Take blocks out of the cache. Sequences that are using them keep them."""
        for block in blocks:
            if (block_hash := self._hashes.pop(block, None)) is not None:
                del self._by_hash[block_hash]
            if block in self._evictable:
                del self._evictable[block]
                self._empty.append(block)

    def invalidate_all(self) -> None:
        self.invalidate(list(self._hashes))
