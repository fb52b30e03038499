"""Granite 3's tool calls."""

import json
from collections.abc import Callable

from lockstep.frontend.tools.base import Call, Schemas, ToolFormat
from lockstep.frontend.tools.objects import object_rules, parse_objects

MARKER = "<|tool_call|>"


class Granite(ToolFormat):
    """The calls are a marker, followed by a JSON list of objects with a name and arguments."""

    # Granite 3.1 usually writes "<tool_call>" as ordinary text instead of the special token.
    start_markers = (MARKER, "<tool_call>")
    special_tokens = (MARKER,)

    def parse(self, text: str, schemas: Schemas) -> list[Call]:
        # `parse_constant=int` makes NaN and Infinity raise ValueError.
        value, _ = json.JSONDecoder(parse_constant=int).raw_decode(text.partition(">")[2].lstrip())
        return parse_objects(value if isinstance(value, list) else [value])

    def render(self, calls: list[Call]) -> str:
        return MARKER + json.dumps([call._asdict() for call in calls], ensure_ascii=False)

    def grammar(self, schemas: Schemas, parallel: bool, token_rule: Callable[[str], str]) -> str:
        more_calls = '(", " call)*' if parallel else ""
        start = f'start: {token_rule(MARKER)} "[" call {more_calls} "]"'
        return "\n".join([start, *object_rules(schemas)])
