"""Reads the headers of the messages that make up an answer, one token at a time."""

from bisect import bisect_right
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

ROLE, NAMED = rf"{exactly(START)}(?:assistant|[\w.]*)", r"to=(?P<recipient>[\w.-]+)"
# A well-formed header, in which any part may be written again.
HEADER = regex.compile(
    rf"(?>\s*(?:{ROLE}|{exactly(CHANNEL)}\s*(?P<channel>final|analysis|commentary|\w*)"
    rf"|{exactly(CONSTRAIN)}\s*(?:json|\w*)|{NAMED}(?: (?:json|code))?|(?:json|code)(?=\s*<\|)))*"
)
# Models put odd words into a header too, so one line after a marker may still be part of it.
ODD_HEADER = regex.compile(
    rf"(?:{exactly(START)}[\w.]{{0,64}})?\s{{0,4}}(?:to=[^\s<]{{0,200}}(?: \w{{0,16}})?)?\s?"
    rf"(?:(?:{exactly(CHANNEL)}|{exactly(CONSTRAIN)}|{exactly(START)})[^\n]{{0,256}})?"
)
CHANNEL_NAME = regex.compile(rf"{exactly(CHANNEL)}\s*(final|analysis|commentary|\w+)")
RECIPIENT = regex.compile(NAMED)
MAX_HEADER_TOKENS = 512


class Header(NamedTuple):
    channel: str = "final"
    recipient: str | None = None
    is_closed: bool = True  # Whether <|message|> ended it, or the content just began.


class Channels:
    """Tells the tokens of headers from those of the messages' contents."""

    def __init__(self, tokenizer: Tokenizer, in_header: bool) -> None:
        self._tokenizer = tokenizer
        markers = START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN
        self._markers = {tokenizer.added_token(marker): marker for marker in markers}
        self._header: list[int] | None = [] if in_header else None

    def push(self, token: int) -> tuple[Header | None, list[int]]:
        """Return the header that this token completes, if any, and the tokens of content."""
        marker = self._markers.get(token)
        if marker in (END, CALL, RETURN):
            ended, self._header = self.finish(cut_off=False), []
            return ended
        if self._header is None:
            if marker in (START, CHANNEL):  # Models sometimes leave out the end of a message.
                self._header = [token]
            return None, [] if marker else [token]
        if marker == MESSAGE:
            text, self._header = self._text(self._header), None
            return _parse(text), []
        if marker in (START, CHANNEL) and self._has_words([*self._header, token]):
            ended, self._header = self.finish(cut_off=False), [token]
            return ended
        self._header.append(token)
        text = self._text(self._header)
        may_go_on = any(each.fullmatch(text, partial=True) for each in (ODD_HEADER, HEADER))
        if may_go_on and len(self._header) < MAX_HEADER_TOKENS:
            return None, []
        return self._begin_content(self._header)

    def finish(self, cut_off: bool) -> tuple[Header | None, list[int]]:
        """Return, as `push` does, what was being held back although it is no header."""
        held = self._header or []
        if cut_off and self._has_marker(held) and HEADER.fullmatch(self._text(held), partial=True):
            return None, []
        return self._begin_content(held) if self._content_of(held) else (None, [])

    def _begin_content(self, held: list[int]) -> tuple[Header, list[int]]:
        """The model has left out <|message|>, or the whole header."""
        self._header = None
        if not self._has_marker(held):
            return Header(), held
        return _parse(self._header_text(held))._replace(is_closed=False), self._content_of(held)

    def _content_of(self, held: list[int]) -> list[int]:
        """Return the tokens that follow the well-formed part of a header."""
        length = len(self._header_text(held)) if self._has_marker(held) else 0
        ends = range(1, len(held) + 1)
        start = bisect_right(ends, length, key=lambda end: len(self._text(held[:end])))
        return [token for token in held[start:] if token not in self._markers]

    def _has_words(self, held: list[int]) -> bool:
        return any(map(str.isalnum, self._text(self._content_of(held))))

    def _header_text(self, held: list[int]) -> str:
        found = HEADER.match(self._text(held))
        return found[0] if found else ""

    def _has_marker(self, tokens: list[int]) -> bool:
        return not self._markers.keys().isdisjoint(tokens)

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode_part(tokens, keep_special=True)


def _parse(header: str) -> Header:
    """The last channel and the last recipient count. A new header for the answer has none."""
    channel = [*CHANNEL_NAME.findall(header)] or ["final"]
    if channel[-1] == "final" and len(channel) > 1:
        header = header[max(header.rfind(START), header.rfind(CHANNEL)) :]
    recipient = [*RECIPIENT.findall(header)] or ["user"]
    return Header(channel[-1], None if recipient[-1] in ("user", "assistant") else recipient[-1])
