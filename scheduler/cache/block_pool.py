"""Who holds which KV block, and the prefix cache over those blocks."""

import hashlib
from array import array
from collections import OrderedDict


def root_hash(salt: str) -> bytes:
    """Another hash than a block's, so that no salt can pose as a prefix."""
    return hashlib.blake2s(salt.encode()).digest()


def hash_block(parent: bytes, tokens: list[int]) -> bytes:
    """Names a block by all that precedes it. A collision would hand one user another's text."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


class BlockPool:
    """Every block is held, or idle but cached, or empty. Snapshots are pooled the same way."""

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

    def find(self, key: bytes) -> int | None:
        return self._by_hash.get(key)

    def is_shared(self, block: int) -> bool:
        return self._ref_counts[block] > 1

    def allocate(self, count: int, shared: list[int] | None = None) -> list[int] | None:
        """Hold the cached blocks `shared` and `count` new ones: all of them, or none."""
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
        # Backwards, so that a prefix outlives the blocks that are useless without it.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hashes:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def cache(self, block: int, key: bytes) -> None:
        if key not in self._by_hash:
            self._by_hash[key] = block
            self._hashes[block] = key

    def invalidate(self, blocks: list[int]) -> None:
        for block in blocks:
            if (key := self._hashes.pop(block, None)) is not None:
                del self._by_hash[key]
            if block in self._evictable:
                del self._evictable[block]
                self._empty.append(block)
