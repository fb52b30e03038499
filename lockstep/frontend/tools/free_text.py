"""Reads the input of a tool that takes free text, where the model has not wrapped it as asked."""

from functools import cache

from lockstep.frontend.tools.base import CallWriter
from lockstep.frontend.tools.json_stream import escaped
from lockstep.frontend.tools.reader import END, Malformed, Parser, Pattern, Reader

LINE_BREAK = Pattern(r"\n")


def copy_free_text(key: str, reader: Reader, calls: CallWriter, end: Pattern) -> Parser[None]:
    """Write the text that precedes `end`, which is not consumed, as a member of a JSON object."""
    yield from reader.accept(LINE_BREAK)
    calls.write(f'"{key}": "')
    if not (yield from reader.scan(_before(end), lambda text: calls.write(escaped(text)))):
        raise Malformed
    calls.write('"')


@cache
def _before(end: Pattern) -> Pattern:
    return Pattern(f"(?P<next>{end.source}|{END})")
