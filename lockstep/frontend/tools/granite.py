"""Granite 3: a marker, then a JSON list of objects with a name and arguments."""

import json
from collections.abc import Callable

import msgspec

from lockstep.frontend.constraints import json_rule, literal
from lockstep.frontend.tools.format import Call, Format, Schemas

MARKER = "<|tool_call|>"


class _Written(msgspec.Struct):
    name: str
    arguments: dict[str, object] = {}


class Granite(Format):
    openers = (MARKER, "<tool_call>")  # Version 3.1 mostly spells out the second.
    markup = (MARKER,)

    def read(self, text: str, schemas: Schemas) -> list[Call]:
        value, _ = json.JSONDecoder(parse_constant=int).raw_decode(text.partition(">")[2].lstrip())
        written = msgspec.convert(value if isinstance(value, list) else [value], list[_Written])
        return [Call(call.name, call.arguments) for call in written]

    def write(self, calls: list[Call]) -> str:
        return MARKER + json.dumps([call._asdict() for call in calls], ensure_ascii=False)

    def grammar(self, schemas: Schemas, several: bool, token: Callable[[str], str]) -> str:
        more = '(", " call)*' if several else ""
        lines = [f'start: {token(MARKER)} "[" call {more} "]"']
        heads = [literal(f'{{"name": "{name}", "arguments": ') for name in schemas]
        lines.append("call: " + " | ".join(f'{head} tool{n} "}}"' for n, head in enumerate(heads)))
        lines += [f"tool{n}: {json_rule(schema)}" for n, schema in enumerate(schemas.values())]
        return "\n".join(lines)
