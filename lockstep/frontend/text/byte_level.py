"""Byte-level vocabularies write printable bytes as themselves, and the others as U+0100 onwards."""

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_CHARACTER_OF = {b: chr(b) for b in _PRINTABLE} | {b: chr(256 + n) for n, b in enumerate(_OTHERS)}
BYTE_OF = {character: byte for byte, character in _CHARACTER_OF.items()}


def spell(data: bytes) -> str:
    """Return bytes as such a vocabulary writes them."""
    return data.decode("latin-1").translate(_CHARACTER_OF)
