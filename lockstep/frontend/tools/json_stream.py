"""Copies a JSON value as the model writes it, so that what is passed on is always valid so far.

It takes what models really write: Python's quotes and literals, raw line breaks in strings,
unknown escapes, and a comma before a closing bracket.
"""

import json
from typing import Any, Literal

import jiter

from lockstep.frontend.tools.reader import END, Malformed, Parser, Pattern, Reader, Write

MAX_DEPTH = 60  # With the message around it, such a value can still be sent back in a request.
LITERALS = {"True": "true", "False": "false", "None": "null"}
ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"} | {c: c for c in "\"'\\/"}

NUMBER = r"-?(?:0|[1-9][0-9]{0,999})(?:\.[0-9]{1,999})?(?:[eE][-+]?[0-9]{1,999})?"
VALUE_START = Pattern(rf"""[{{\["']|{NUMBER}|true|false|null|True|False|None""")
QUOTE, COLON, COMMA = Pattern("[\"']"), Pattern(":"), Pattern(",")
CLOSING = {"{": Pattern(r"\}"), "[": Pattern(r"\]")}
STRING_BREAKS = {quote: Pattern(rf"[{quote}\\]") for quote in "\"'"}
HEX = "[0-9a-fA-F]"
ESCAPE = Pattern(
    rf"u([dD][89abAB]{HEX}{{2}})\\u([dD][c-fC-F]{HEX}{{2}})"
    rf"|u({HEX}{{4}})|x({HEX}{{2}})|U(000{HEX}{{5}}|0010{HEX}{{4}})|[bfnrt\"'\\/]"
)
AT_END = Pattern(f"(?P<next>{END})")


def escaped(text: str) -> str:
    """Return `text` as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def copy_value(reader: Reader, write: Write, depth: int = 0) -> Parser[None]:
    """Read one value, and write it out as JSON on one line."""
    yield from reader.skip_space()
    start = (yield from reader.expect(VALUE_START))[0]
    if start in STRING_BREAKS:
        write('"')
        yield from _read_string(reader, start, lambda text: write(escaped(text)))
        write('"')
    elif start in CLOSING:
        if depth == MAX_DEPTH:
            raise Malformed
        write(start)
        separator = ""
        while (yield from has_next_item(reader, start, first=not separator)):
            if start == "{":
                separator += f'"{escaped((yield from read_key(reader)))}": '
            write(separator)
            yield from copy_value(reader, write, depth + 1)
            separator = ", "
        write("}" if start == "{" else "]")
    else:
        write(LITERALS.get(start, start))


def has_next_item(reader: Reader, bracket: str, first: bool) -> Parser[bool]:
    """In an object or array, read up to its next item, or else past its closing bracket."""
    yield from reader.skip_space()
    separated = first or (yield from reader.accept(COMMA))
    yield from reader.skip_space()
    if (yield from reader.accept(CLOSING[bracket])):
        return False
    if not separated:
        raise Malformed
    return True


def read_key(reader: Reader) -> Parser[str]:
    """Read an object's key, and the colon after it."""
    parts: list[str] = []
    yield from _read_string(reader, (yield from reader.expect(QUOTE))[0], parts.append)
    yield from reader.skip_space()
    yield from reader.expect(COLON)
    yield from reader.skip_space()
    return "".join(parts)


def as_json(text: str) -> str | None:
    """Return the JSON of the one value that `text` holds, or None if it holds anything else."""
    reader, parts = Reader(), list[str]()
    reader.feed(text)
    reader.end(cut_off=False)

    def parse() -> Parser[None]:
        yield from copy_value(reader, parts.append)
        yield from reader.skip_space()
        yield from reader.expect(AT_END)

    try:
        next(parse(), None)
    except Malformed:
        return None
    return "".join(parts)


def decode_arguments(text: str, partial_strings: bool = False) -> dict[str, Any]:
    """Return a call's arguments, as far as they are complete. Anything but an object has none."""
    mode: Literal["trailing-strings", "on"] = "trailing-strings" if partial_strings else "on"
    try:
        value = jiter.from_json(text.encode(), partial_mode=mode, allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _read_string(reader: Reader, quote: str, write: Write) -> Parser[None]:
    """Write out a string's decoded text. Its opening quote has been read."""
    while found := (yield from reader.scan(STRING_BREAKS[quote], write)):
        if found[0] == quote:
            return
        if not (escape := (yield from reader.accept(ESCAPE))):
            write("\\")
        elif escape[0] in ESCAPES:
            write(ESCAPES[escape[0]])
        else:
            units = "".join(chr(int(digits, 16)) for digits in escape.groups() if digits)
            # This joins a pair of surrogates, and replaces a lone one.
            write(units.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    raise Malformed
