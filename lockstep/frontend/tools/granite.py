"""Granite 3: a marker, then a JSON list of objects with a name and arguments."""

import json
from collections.abc import Callable

from lockstep.frontend.tools.base import Call, Format, Schemas
from lockstep.frontend.tools.objects import object_rules, read_objects

MARKER = "<|tool_call|>"


class Granite(Format):
    openers = (MARKER, "<tool_call>")  # Version 3.1 mostly spells out the second.
    markup = (MARKER,)

    def read(self, text: str, schemas: Schemas) -> list[Call]:
        value, _ = json.JSONDecoder(parse_constant=int).raw_decode(text.partition(">")[2].lstrip())
        return read_objects(value if isinstance(value, list) else [value])

    def write(self, calls: list[Call]) -> str:
        return MARKER + json.dumps([call._asdict() for call in calls], ensure_ascii=False)

    def grammar(self, schemas: Schemas, several: bool, token: Callable[[str], str]) -> str:
        more = '(", " call)*' if several else ""
        start = f'start: {token(MARKER)} "[" call {more} "]"'
        return "\n".join([start, *object_rules(schemas)])
