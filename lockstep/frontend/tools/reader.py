"""Lets a parser be written as straight code, although its text arrives a token at a time.

A parser is a generator that yields whenever it needs more text. `Reader` lets it go on only once
no later text could change a match, so its result cannot depend on how the text was split.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

# Decoded text never holds a lone surrogate, so these three can stand for other things.
END = "\ud800"  # Patterns see this after the text, if the model itself ended the answer.
CUT = "\ud801"  # They see this instead if a limit or a stop string did.
NEVER = "\ud802"
SPACE = r"\s{0,16}"  # Bounded, so that a parser never holds back a long run of white space.

Result = TypeVar("Result")
Parser = Generator[None, None, Result]
Match = regex.Match[str]
Write = Callable[[str], None]


class Malformed(Exception):
    """The text is not what the format calls for."""


class Pattern:
    """A regular expression. It may end in a group named `next`, which is matched and not consumed.

    It must not use a look-ahead for that, because partial matching does not see into one.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self.complete = regex.compile(source, regex.DOTALL)
        # This matches, partially, exactly where the pattern could still run past the text's end.
        self.undecided = regex.compile(f"(?:{source}){NEVER}", regex.DOTALL)


def exactly(text: str) -> str:
    """Return the source of a pattern that matches only `text`."""
    return regex.escape(text, literal_spaces=True)


NOT_SPACE = Pattern(r"(?P<next>\S)")


class Reader:
    def __init__(self) -> None:
        self._text = ""  # What has arrived and has not been consumed.
        self._ended = False
        self._recorded: list[str] | None = None

    def feed(self, text: str) -> None:
        self._text += text

    def end(self, cut_off: bool) -> None:
        self._text += CUT if cut_off else END
        self._ended = True

    def record(self, start: str = "") -> None:
        """Keep what is consumed from now on, after `start`, in case it turns out to be no call."""
        self._recorded = [start]

    def take_recorded(self) -> str:
        recorded, self._recorded = self._recorded or [], None
        return "".join(recorded)

    def peek(self, pattern: Pattern) -> Parser[Match | None]:
        """Return the pattern's match at the current position, or None."""
        while not self._ended and pattern.undecided.match(self._text, partial=True):
            yield
        return pattern.complete.match(self._text)

    def accept(self, pattern: Pattern) -> Parser[Match | None]:
        """Consume and return the pattern's match at the current position, or return None."""
        if match := (yield from self.peek(pattern)):
            self._consume(_end(match))
        return match

    def expect(self, pattern: Pattern) -> Parser[Match]:
        if match := (yield from self.accept(pattern)):
            return match
        raise Malformed

    def scan(self, pattern: Pattern, write: Write) -> Parser[Match | None]:
        """Write out the text before the pattern's next match as it arrives, and consume the match.

        Returns None if the text ends first.
        """
        while True:
            match, decided = pattern.complete.search(self._text), len(self._text) - 1
            if not self._ended:
                undecided = pattern.undecided.search(self._text, partial=True)
                decided = undecided.start() if undecided else len(self._text)
            if match and (self._ended or match.start() < decided):
                write(self._consume(match.start()))
                self._consume(_end(match) - match.start())
                return match
            write(self._consume(decided))
            if self._ended:
                return None
            yield

    def skip_space(self) -> Parser[None]:
        yield from self.scan(NOT_SPACE, discard)

    def _consume(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        if self._recorded is not None:
            self._recorded.append(taken)
        return taken


def _end(match: Match) -> int:
    return match.end() if match.groupdict().get("next") is None else match.start("next")


def discard(text: str) -> None:
    """Be the `Write` for text that is not needed."""
