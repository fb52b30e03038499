"""Tokenizes a long text in pieces, with the same result as in one go.

The tokenizers library takes some 200 bytes for each byte of a text, and cannot be interrupted.
"""

import re
from collections.abc import Callable, Iterator

from lockstep.frontend.errors import ApiError

PIECE_LENGTH = 16_384
# A text is refused if this many more characters hold no place to cut.
MAX_UNBROKEN_LENGTH = 131_072
CONTEXT_LENGTH = 128
# Between a letter or digit and punctuation, and before a space, no pre-tokenizer's choice depends
# on text that is far away.
WORD_END = re.compile(r"(?<=[^\W_])[\s!-/:-@\[-`{-~\u3001\u3002\uff0c]|(?<=\S) ")

Encode = Callable[[str], list[int]]


def encode_in_pieces(encode: Encode, text: str) -> Iterator[list[int]]:
    """Yield lists of token ids that add up to those of `text`."""
    start, context = 0, ""
    while start < len(text):
        cut = _find_cut(encode, text, start + PIECE_LENGTH)
        end = start + PIECE_LENGTH + MAX_UNBROKEN_LENGTH if cut is None else cut
        # Some tokenizers treat the start of a text specially, so a piece follows its context.
        tokens = encode(context + text[start:end])[len(encode(context)) :]
        if cut is None and end < len(text):
            # The caller may need no more than these, or find that they are already too many.
            yield tokens[:-CONTEXT_LENGTH]
            raise ApiError(
                f"The text has over {MAX_UNBROKEN_LENGTH} characters in a row in which no word "
                "ends. Put spaces among them, or send token ids."
            )
        yield tokens
        start, context = end, text[end - CONTEXT_LENGTH : end]


def _find_cut(encode: Encode, text: str, earliest: int) -> int | None:
    """Return a position after which the text does not change the tokens before it."""
    latest = earliest + MAX_UNBROKEN_LENGTH
    while found := WORD_END.search(text, earliest, latest):
        at = found.start()
        before, after = text[at - CONTEXT_LENGTH : at], text[at : at + CONTEXT_LENGTH]
        # How a long run of one kind of character ends in tokens depends on where it began.
        if WORD_END.search(before):
            tokens = encode(before)
            if encode(before + after)[: len(tokens)] == tokens:
                return at
        earliest = at + CONTEXT_LENGTH // 4
    return None
