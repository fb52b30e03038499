"""Who holds which KV block, and the prefix cache over those blocks."""

import hashlib
from array import array
from collections import OrderedDict


def root_key(salt: str) -> bytes:
    """Another hash than a block's, so that no salt can pose as a prefix."""
    return hashlib.blake2s(salt.encode()).digest()


def block_key(parent: bytes, tokens: list[int]) -> bytes:
    """Names a block by all that precedes it. A collision would hand one user another's text."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


class BlockPool:
    """Every block is held, or idle but cached, or empty. Snapshots are pooled the same way."""

    def __init__(self, size: int) -> None:
        self.size = size
        # A stack, so that memory which is resident already is used again first.
        self._empty = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._holders = [0] * size
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1

    def take(self, count: int, shared: list[int] | None = None) -> list[int] | None:
        """Hold the cached blocks `shared` and `count` new ones: all of them, or none."""
        blocks = list(shared or ())
        if count + sum(block in self._idle for block in blocks) > self.available:
            return None
        for block in blocks:
            self._idle.pop(block, None)
        for _ in range(count):
            if not self._empty:
                self.forget([next(iter(self._idle))])
            blocks.append(self._empty.pop())
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def release(self, blocks: list[int]) -> None:
        # Backwards, so that a prefix outlives the blocks that are useless without it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._keys:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def remember(self, block: int, key: bytes) -> None:
        if key not in self._by_key:
            self._by_key[key] = block
            self._keys[block] = key

    def forget(self, blocks: list[int]) -> None:
        for block in blocks:
            if (key := self._keys.pop(block, None)) is not None:
                del self._by_key[key]
            if block in self._idle:
                del self._idle[block]
                self._empty.append(block)
