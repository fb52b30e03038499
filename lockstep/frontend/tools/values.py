"""Helpers for the formats that put each argument between tags.

There a string is written bare, without quotes, and any other value as JSON. Under a grammar, a
string that has constraints, or could be taken for another type, is written as JSON too.
"""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.grammar.schema import CHARACTERS_PER_PART
from lockstep.frontend.tools.base import CallWriter
from lockstep.frontend.tools.free_text import copy_free_text
from lockstep.frontend.tools.json_stream import as_json, copy_value, escaped
from lockstep.frontend.tools.reader import END, NEVER, SPACE, Malformed, Parser, Pattern, Reader
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.signature import ALL_TYPES, TYPE_NAMES, Signature, ValueType

OPENING_BRACKET = Pattern(rf"{SPACE}[\[{{]")
ANY_KEY = r"/[A-Za-z0-9_.-]{1,64}/"


class ArgumentWriter:
    """Writes a call's arguments as one JSON object, while their values are read one by one."""

    def __init__(self, name: str, reader: Reader, calls: CallWriter, python: bool = False) -> None:
        """`python` says that the model may write True, False and None, as its template does."""
        self.types = calls.start(name)
        self._reader = reader
        self._calls = calls
        self._python = python
        self._separator = ""
        calls.write("{")

    def read_free_text(self, first_key: Pattern, end: Pattern) -> Parser[None]:
        """Read any free text that stands where the first key, or the call's `end`, is due."""
        reader, key = self._reader, self.types.text_key
        if key and not ((yield from reader.peek(first_key)) or (yield from reader.peek(end))):
            yield from copy_free_text(key, reader, self._calls, end)

    def read_value(self, key: str, end: Pattern, is_string: bool | None = None) -> Parser[None]:
        """Read a value and the `end` after it. `is_string` is what the model says of its type."""
        reader, write, value_type = self._reader, self._calls.write, self.types.of(key)
        write(f'{self._separator}"{escaped(key)}": ')
        self._separator = ", "
        types = value_type.types or ALL_TYPES
        if is_string and "string" in types:
            types = frozenset({"string"})
        may_be_text = "string" in types and is_string is not False
        is_json = self._calls.rules.by_grammar and not value_type.bare
        if not is_json and not may_be_text and types & {"array", "object"}:
            is_json = bool((yield from reader.peek(OPENING_BRACKET)))
        if is_json:
            yield from copy_value(reader, write, depth=1)
            yield from reader.skip_space()
            yield from reader.expect(end)
        elif may_be_text and not (yield from reader.peek(_other_value(types, self._python))):
            write('"')
            yield from self._scan(end, lambda text: write(escaped(text)))
            write('"')
        else:
            parts: list[str] = []
            yield from self._scan(end, parts.append)
            write(_typed("".join(parts), types, value_type))

    def end(self) -> None:
        self._calls.write("}")
        self._calls.end()

    def _scan(self, end: Pattern, write: Callable[[str], None]) -> Parser[None]:
        if not (yield from self._reader.scan(end, write)):
            raise Malformed


@cache
def _other_value(types: frozenset[str], python: bool) -> Pattern:
    """Return a pattern for the start of a value that may be one of `types`, and not a string."""
    last = rf"{SPACE}[<{END}]"
    starts = {
        "null": f"(?:null|None){last}" if python else f"null{last}",
        "boolean": f"(?:[tT]rue|[fF]alse){last}" if python else f"(?:true|false){last}",
        "integer": "-?[0-9]",
        "number": "-?[0-9]",
        "array": r"\[",
        "object": r"\{",
    }
    return Pattern("|".join([NEVER, *(start for name, start in starts.items() if name in types)]))


def _typed(text: str, types: frozenset[str], value_type: ValueType) -> str:
    """Return the JSON of a bare value. It is a string unless it spells another of `types`."""
    value = as_json(text)
    if value is not None and text not in (value_type.texts or ()):
        found = TYPE_NAMES[type(json.loads(value))]
        if found in types or "string" not in types:
            return value
    return f'"{escaped(text)}"'


def render_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def arguments_rule(
    tool: Signature,
    rules: Rules,
    opening: Callable[[str, bool], str],
    closing: tuple[str, str],
    after: str,
) -> str:
    """Return the Lark expression for a tool's arguments, in the order of its schema.

    `opening` gives the expression for what precedes a value, from the expression for its key and
    whether it is a bare string. A value is followed by the text and the token in `closing`, and
    then by the expression `after`.
    """
    end = f"{literal(closing[0]) if closing[0] else ''} {rules.token(closing[1])}"

    def argument(key: str, node: Any, bare: bool) -> str:
        allowed = tool.value_type(node)
        if not bare:
            return rules.rule(
                f"{opening(key, False)} {rules.json(tool.schema, node)} {end} {after}"
            )
        forms = [f'{opening(key, False)} "null" {end}'] if "null" in allowed.types else []
        if "string" in allowed.types and allowed.texts is None:
            forms.append(f"{opening(key, True)} {rules.text_until(*closing)}")
        elif "string" in allowed.types:
            texts = " | ".join(map(literal, sorted(allowed.texts or ())))
            tool.schema.budget.spend(len(texts) // CHARACTERS_PER_PART)
            forms.append(f"{opening(key, True)} ({texts}) {end}")
        return rules.rule(f"({' | '.join(forms)}) {after}")

    variants = []
    for properties, required, additional in tool.variants:
        parts = [
            argument(literal(key), node, tool.types.of(key).bare) + ("" if key in required else "?")
            for key, node in properties.items()
            if node is not False
        ]
        others = True if additional is None else additional
        for key in sorted(required - properties.keys()):
            parts.append(argument(literal(key), others, tool.types.of(key).bare))
        # Other keys could repeat a listed one, so only a schema that lists none may have them.
        if not tool.types.by_key and others is not False:
            parts.append(argument(ANY_KEY, others, tool.types.others.bare) + "*")
        variants.append(" ".join(parts) or '""')
    return rules.one_of(variants)
