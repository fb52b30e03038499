"""Helpers for the formats that write a call as a JSON object with a name and arguments."""

import msgspec

from lockstep.frontend.grammar.build import json_rule, literal
from lockstep.frontend.tools.base import Call, Schemas


class _CallObject(msgspec.Struct):
    name: str
    arguments: dict[str, object] = {}


def parse_objects(values: list[object]) -> list[Call]:
    """Convert decoded JSON objects to calls. Raises ValueError if one has the wrong shape."""
    return [Call(call.name, call.arguments) for call in msgspec.convert(values, list[_CallObject])]


def object_rules(schemas: Schemas) -> list[str]:
    """Return the Lark rules that define `call` as such an object, for any of these tools."""
    heads = [literal(f'{{"name": "{name}", "arguments": ') for name in schemas]
    lines = ["call: " + " | ".join(f'{head} tool{n} "}}"' for n, head in enumerate(heads))]
    return lines + [f"tool{n}: {json_rule(schema)}" for n, schema in enumerate(schemas.values())]
