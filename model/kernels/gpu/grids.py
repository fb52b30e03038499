"""Arithmetic for launches."""

from typing import Any


def blocks_of(count: int, size: Any) -> int:
    return -(-count // int(size))


def lanes_for(count: int) -> int:
    return 1 << (count - 1).bit_length()
