"""A call as a JSON object with a name and arguments."""

import msgspec

from lockstep.frontend.grammar.build import json_rule, literal
from lockstep.frontend.tools.base import Call, Schemas


class _Written(msgspec.Struct):
    name: str
    arguments: dict[str, object] = {}


def read_objects(values: list[object]) -> list[Call]:
    return [Call(call.name, call.arguments) for call in msgspec.convert(values, list[_Written])]


def object_rules(schemas: Schemas) -> list[str]:
    """Lark that defines `call`."""
    heads = [literal(f'{{"name": "{name}", "arguments": ') for name in schemas]
    lines = ["call: " + " | ".join(f'{head} tool{n} "}}"' for n, head in enumerate(heads))]
    return lines + [f"tool{n}: {json_rule(schema)}" for n, schema in enumerate(schemas.values())]
