"""From tokens to text, one token at a time, so that the split into steps cannot change it."""

from collections.abc import Callable

INCOMPLETE = "\ufffd"


class Detokenizer:
    """Decodes new tokens behind the ones before them, since spacing can depend on those."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._context: list[int] = []
        self._unsent: list[int] = []

    def push(self, token: int) -> str:
        """The new text, which waits while it ends inside a character."""
        self._unsent.append(token)
        text = self.rest()
        if not text or text.endswith(INCOMPLETE):
            return ""
        self._context, self._unsent = self._unsent, []
        return text

    def rest(self) -> str:
        return self._decode(self._context + self._unsent)[len(self._decode(self._context)) :]


class StopStrings:
    """Passes text on, except for an ending that may yet turn out to begin a stop string."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self.held = ""
        self.stopped = False
        self.rest = ""  # Once stopped: the stop string, and what had followed it.

    def push(self, text: str) -> str:
        text = self.held + text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            cut = min(found)[1]
            self.held, self.stopped, self.rest = "", True, text[cut:]
            return text[:cut]
        cut = min((_first_overlap(text, stop) for stop in self._stops), default=len(text))
        self.held = text[cut:]
        return text[:cut]


def _first_overlap(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
