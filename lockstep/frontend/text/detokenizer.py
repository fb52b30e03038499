"""Incremental detokenization, and the detection of stop strings in a stream of text."""

from collections.abc import Callable

REPLACEMENT_CHARACTER = "\ufffd"


class Detokenizer:
    """Decodes one token at a time, so that the text does not depend on the split into steps.

    New tokens are decoded together with those just before them, since spacing can depend on those.
    """

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._context: list[int] = []
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        """Add a token and return the new text. Text that ends inside a character is held back."""
        self._pending.append(token)
        text = self.pending_text()
        if not text or text.endswith(REPLACEMENT_CHARACTER):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def pending_text(self) -> str:
        """Return the text that is being held back."""
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]


class StopStrings:
    """Passes text on until a stop string, holding back any ending that could begin one."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self.pending = ""  # The text that is being held back.
        self.stopped = False
        self.remainder = ""  # After a stop, this holds the stop string and what followed it.

    def push(self, text: str) -> str:
        """Add text, and return the part that is now known to come before any stop string."""
        text = self.pending + text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            cut = min(found)[1]  # The match that ends first wins, as it would token by token.
            self.pending, self.stopped, self.remainder = "", True, text[cut:]
            return text[:cut]
        cut = min((_partial_match_start(text, stop) for stop in self._stops), default=len(text))
        self.pending = text[cut:]
        return text[:cut]


def _partial_match_start(text: str, stop: str) -> int:
    """Return where the longest suffix of `text` that is a prefix of `stop` starts."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
