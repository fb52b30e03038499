"""Helpers for the formats that write a call as a JSON object with a name and arguments."""

import json

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import CallWriter
from lockstep.frontend.tools.json_stream import as_json, copy_value, has_next_item, read_key
from lockstep.frontend.tools.reader import Malformed, Parser, Pattern, Reader
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.signature import Signature

ARGUMENT_KEYS = ("arguments", "parameters")
OBJECT, ARRAY = Pattern(r"\{"), Pattern(r"\[")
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


def read_arguments(name: str, reader: Reader, calls: CallWriter) -> Parser[None]:
    """Stream a call whose arguments, a JSON object, come next."""
    yield from reader.skip_space()
    if not (yield from reader.peek(OBJECT)):
        raise Malformed
    calls.start(name)
    yield from copy_value(reader, calls.write)
    calls.end()


def object_rule(tools: dict[str, Signature], rules: Rules, more_keys: str = "") -> str:
    """Return the Lark expression for such an object, for any of these tools."""
    forms = (
        literal(f'{{"name": "{name}", "arguments": ') + f" {rules.json_object(tool.schema)}"
        for name, tool in tools.items()
    )
    return rules.rule(f'{rules.one_of(forms)} {more_keys} "}}"')


def _read_object(reader: Reader, calls: CallWriter) -> Parser[None]:
    """Read one call. Its arguments stream if its name comes first, and otherwise wait for it."""
    yield from reader.expect(OBJECT)
    name, arguments, streamed, first = "", "{}", False, True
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
            elif key in ARGUMENT_KEYS:
                arguments = _as_object("".join(parts))
        if streamed and not (yield from reader.peek(MORE_ITEMS)):
            return
    if not streamed:
        calls.start(name)
        calls.write(arguments)
        calls.end()


def _as_object(value: str) -> str:
    """Return the JSON of arguments that are an object, an object in a string, or null."""
    if value.startswith('"'):
        value = as_json(json.loads(value) or "{}") or ""
    if value == "null":
        return "{}"
    if not value.startswith("{"):
        raise Malformed
    return value
