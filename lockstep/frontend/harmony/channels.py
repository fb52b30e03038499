"""Reads the headers of the messages that make up an answer, one token at a time."""

from typing import NamedTuple

import regex

from lockstep.frontend.text.tokenizer import Tokenizer
from lockstep.frontend.tools.harmony import (
    CALL,
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    RETURN,
    START,
)
from lockstep.frontend.tools.reader import exactly

# What may precede <|message|>: a role, a recipient, and then a channel or a content type.
HEADER = regex.compile(
    rf"(?:{exactly(START)}[\w.]{{0,64}})?\s{{0,4}}(?:to=[^\s<]{{0,200}}(?: \w{{0,16}})?)?\s?"
    rf"(?:(?:{exactly(CHANNEL)}|{exactly(CONSTRAIN)})[^\n]{{0,256}})?"
)
CHANNEL_NAME = regex.compile(rf"{exactly(CHANNEL)}\s*(\w+)")
RECIPIENT = regex.compile(r"to=([^\s<]+)")


class Header(NamedTuple):
    channel: str = "final"
    recipient: str | None = None


class Channels:
    """Tells the tokens of headers from those of the messages' contents."""

    def __init__(self, tokenizer: Tokenizer, in_header: bool) -> None:
        self._tokenizer = tokenizer
        markers = START, CHANNEL, MESSAGE, END, CALL, RETURN
        self._markers = {tokenizer.added_token(marker): marker for marker in markers}
        self._header: list[int] | None = [] if in_header else None

    def push(self, token: int) -> tuple[Header | None, list[int]]:
        """Return the header that this token completes, if any, and the tokens of content."""
        marker = self._markers.get(token)
        if marker in (END, CALL, RETURN):
            ended, self._header = self.finish(), []
            return ended
        if marker == START or (marker == CHANNEL and self._header is None):
            self._header = [token]  # Models sometimes leave out the end of the message before.
        elif self._header is None:
            return None, [] if marker else [token]
        elif marker == MESSAGE:
            text, self._header = self._text(self._header), None
            return _parse(text), []
        else:
            self._header.append(token)
            if not HEADER.fullmatch(self._text(self._header), partial=True):
                return self._as_content(self._header)
        return None, []

    def finish(self) -> tuple[Header | None, list[int]]:
        """Return, as `push` does, what was being held back although it is no header."""
        held = self._header
        if held and not any(token in self._markers for token in held):
            return self._as_content(held)
        return None, []

    def _as_content(self, tokens: list[int]) -> tuple[Header, list[int]]:
        """The model has written text where a header was due."""
        self._header = None
        channel = _parse(self._text(tokens)).channel
        return Header(channel), [token for token in tokens if token not in self._markers]

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode_part(tokens, keep_special=True)


def _parse(header: str) -> Header:
    channel, recipient = CHANNEL_NAME.search(header), RECIPIENT.search(header)
    addressed = recipient[1] if recipient and recipient[1] not in ("user", "assistant") else None
    return Header(channel[1] if channel else "final", addressed)
