"""Helpers for the formats that write a call as a JSON object with a name and arguments."""

import json

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import CallWriter
from lockstep.frontend.tools.free_text import copy_free_text
from lockstep.frontend.tools.json_stream import (
    QUOTE,
    as_json,
    copy_value,
    escaped,
    has_next_item,
    read_key,
)
from lockstep.frontend.tools.reader import SPACE, Malformed, Parser, Pattern, Reader
from lockstep.frontend.tools.rules import GAP, Rules
from lockstep.frontend.tools.signature import Signature

ARGUMENT_KEYS = ("arguments", "parameters")
OBJECT, ARRAY = Pattern(r"\{"), Pattern(r"\[")
KEYED_OBJECT = Pattern(rf"""{SPACE}\{{{SPACE}["'}}]""")
# Models often leave out the last brackets of a call whose arguments are complete.
MORE_ITEMS = Pattern(r"\s{0,64}[,}\]]")


def read_objects(reader: Reader, calls: CallWriter) -> Parser[None]:
    """Read one call, or a JSON list of them."""
    yield from reader.skip_space()
    if not (yield from reader.accept(ARRAY)):
        yield from _read_object(reader, calls)
        return
    if not (yield from has_next_item(reader, "[", first=True)):
        raise Malformed
    yield from _read_object(reader, calls)
    while (yield from reader.peek(MORE_ITEMS)) and (yield from has_next_item(reader, "[", False)):
        yield from _read_object(reader, calls)


def read_arguments(
    name: str, reader: Reader, calls: CallWriter, end: Pattern | None = None
) -> Parser[None]:
    """Stream a call whose arguments, a JSON object, come next.

    Free text may stand in their place: up to `end`, or without one as a JSON string.
    """
    key = calls.text_key(name)
    if key and end and not (yield from reader.peek(KEYED_OBJECT)):
        calls.start(name)
        calls.write("{")
        yield from copy_free_text(key, reader, calls, end)
        calls.write("}")
    else:
        yield from reader.skip_space()
        is_text = key and (yield from reader.peek(QUOTE))
        if not (is_text or (yield from reader.peek(OBJECT))):
            raise Malformed
        calls.start(name)
        calls.write(f'{{"{key}": ' if is_text else "")
        yield from copy_value(reader, calls.write)
        calls.write("}" if is_text else "")
    calls.end()


def object_rule(tools: dict[str, Signature], rules: Rules, more_keys: str = "") -> str:
    """Return the Lark expression for such an object, for any of these tools."""
    forms = (
        literal(f'{{"name": "{name}", "arguments": ') + f" {rules.json_object(tool.schema)}"
        for name, tool in tools.items()
    )
    return rules.rule(f'{rules.one_of(forms)} {more_keys} "}}"')


def list_rule(item: str, parallel: bool) -> str:
    """Return the Lark expression for a JSON list of one call, or with `parallel` of several."""
    more_items = f'(", " {item})*' if parallel else ""
    return f'{GAP} "[" {item} {more_items} "]"'


def _read_object(reader: Reader, calls: CallWriter) -> Parser[None]:
    """Read one call. Its arguments stream if its name comes first, and otherwise wait for it."""
    yield from reader.expect(OBJECT)
    name, streamed, first = "", False, True
    others: dict[str, str] = {}  # The JSON of each value that was not streamed.
    while (yield from has_next_item(reader, "{", first)):
        key, first = (yield from read_key(reader)), False
        if key in ARGUMENT_KEYS and name and not streamed and (yield from reader.peek(OBJECT)):
            yield from read_arguments(name, reader, calls)
            streamed = True
        else:
            parts: list[str] = []
            yield from copy_value(reader, parts.append)
            if key == "name":
                name = str(json.loads("".join(parts)))
            elif key not in ("id", "type"):
                others[key] = "".join(parts)
        if streamed and not (yield from reader.peek(MORE_ITEMS)):
            return
    if not streamed:
        arguments = _as_object(others, calls.text_key(name))
        calls.start(name)
        calls.write(arguments)
        calls.end()


def _as_object(values: dict[str, str], text_key: str | None) -> str:
    """Return the JSON of arguments that are an object, an object in a string, or null.

    Free text may be any other string, and arguments may stand beside the name.
    """
    value = next((values[key] for key in ARGUMENT_KEYS if key in values), None)
    if value is None:
        return "{" + ", ".join(f'"{escaped(key)}": {each}' for key, each in values.items()) + "}"
    inner = as_json(json.loads(value) or "{}") or "" if value.startswith('"') else value
    if inner == "null":
        return "{}"
    if inner.startswith("{"):
        return inner
    if text_key is None:
        raise Malformed
    return f'{{"{text_key}": {value}}}'
