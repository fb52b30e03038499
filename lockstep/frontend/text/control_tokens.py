"""Keeps a client's text from becoming the tokens that give a chat its structure.

Before a chat is rendered, a mark is put inside each such token's text, so that the tokenizers
library does not recognise the token. Its normalizer, which runs next, removes the mark. The prompt
is therefore still encoded in one piece, and its text gets the ids that it gets anywhere else.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable
from itertools import groupby
from typing import Any

from lockstep.frontend.errors import ApiError

# No client can know it, and it passes unchanged through a template's `tojson` and `trim`.
MARK = secrets.token_hex(10)
MAX_MARKS = 2**18
MARKUP = re.compile(r"<.+>|\[.+\]|\uff5c.+\uff5c")  # DeepSeek's calls have a word between bars.


def is_control(text: str, special: bool) -> bool:
    """Many tokenizers do not declare `<think>`, or even a role's token, as special."""
    return len(text) > 1 and (special or bool(MARKUP.fullmatch(text)))


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


class ControlTokens:
    """Both patterns match only a first character, after which the mark goes."""

    def __init__(self, texts: Collection[str]) -> None:
        by_first = groupby(sorted(texts), lambda text: text[0])
        rests = {re.escape(first): _trie([text[1:] for text in group]) for first, group in by_first}
        self.whole = _any_of(f"{first}(?={rest})" for first, rest in rests.items())
        # This is for a template that cuts or joins a client's texts into a token.
        self.possible = _any_of(rests)

    def count(self, text: str) -> int:
        return len(self.whole.findall(text))


class Marker:
    """Marks the texts of one request."""

    def __init__(self, pattern: re.Pattern[str], mark: str = MARK) -> None:
        self._pattern = pattern
        self._mark = mark
        self._added = 0

    def text(self, text: str, allowed: tuple[str, ...] = ()) -> str:
        """The `allowed` tokens are left as they are."""

        def mark(found: re.Match[str]) -> str:
            if text.startswith(allowed, found.start()):
                return found[0]
            self._added += len(self._mark)
            if self._added > MAX_MARKS * len(MARK):
                message = f"The messages spell the model's special tokens over {MAX_MARKS} times."
                raise ApiError(message, 413, param="messages")
            return found[0] + self._mark

        return self._pattern.sub(mark, text)

    def json(self, value: Any) -> Any:
        return _map_strings(self.text, value)


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(patterns) or "(?!)")


def _trie(texts: list[str]) -> str:
    """Return a pattern for any of these sorted texts. A plain list of a thousand would be slow."""
    if len(texts) == 1 or not texts[0]:
        return re.escape(texts[0])
    by_first = groupby(texts, lambda text: text[0])
    branches = (re.escape(first) + _trie([text[1:] for text in group]) for first, group in by_first)
    return f"(?:{'|'.join(branches)})"
