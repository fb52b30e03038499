"""Finds stop strings in a stream of text."""

from lockstep.frontend.text.tokenizer import Tokenizer

# Decoded text never holds a lone surrogate, so these can stand for tokens whose text is not shown.
FIRST_PLACEHOLDER, NUM_PLACEHOLDERS = 0xDC00, 0x400


class StopStrings:
    """Passes text on until a stop string, holding back any ending that could begin one."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self.pending = ""  # The text that is being held back.
        self.found: str | None = None

    def push(self, text: str) -> str:
        """Add text, and return the part that is now known to come before any stop string."""
        if not self._stops:
            return text
        text = self.pending + text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, cut = min(found)  # The match that ends first wins, as it would token by token.
            self.pending, self.found = "", text[cut:end]
            return text[:cut]
        cut = min(partial_match_start(text, stop) for stop in self._stops)
        self.pending = text[cut:]
        return text[:cut]


class HiddenStops:
    """Lets stop strings name tokens that the answer does not show, such as special tokens.

    Such a token goes through `StopStrings` as a placeholder, which is removed afterwards.
    """

    def __init__(self, stops: list[str], tokenizer: Tokenizer) -> None:
        joined = "\n".join(stops)
        named = [token for token, text in tokenizer.added_tokens.items() if text in joined]
        self.placeholders = {
            token: chr(FIRST_PLACEHOLDER + number)
            for number, token in enumerate(named[:NUM_PLACEHOLDERS])
        }
        self._texts = {ord(p): tokenizer.added_tokens[t] for t, p in self.placeholders.items()}
        self._nothing = dict.fromkeys(self._texts)
        # Each stop string as it was given, and with placeholders.
        self.stops = list(dict.fromkeys([*stops, *map(self._with_placeholders, stops)]))

    def hide(self, text: str) -> str:
        return text.translate(self._nothing) if self._texts else text

    def spell(self, text: str) -> str:
        return text.translate(self._texts)

    def _with_placeholders(self, stop: str) -> str:
        for code, text in sorted(self._texts.items(), key=lambda item: -len(item[1])):
            stop = stop.replace(text, chr(code))
        return stop


def partial_match_start(text: str, stop: str) -> int:
    """Return where the longest suffix of `text` that is a prefix of `stop` starts."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
