"""Granite 3's tool calls."""

import json

from lockstep.frontend.tools.base import Call, CallWriter, ToolFormat
from lockstep.frontend.tools.hermes import CLOSING
from lockstep.frontend.tools.objects import list_rule, object_rule, read_objects
from lockstep.frontend.tools.reader import Match, Parser, Pattern, Reader
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.signature import Signature

MARKER = "<|tool_call|>"


class Granite(ToolFormat):
    """The calls are a marker, followed by a JSON list of objects with a name and arguments."""

    # Granite 3.1 usually writes "<tool_call>" as ordinary text instead of the special token.
    start = Pattern(r"<\|tool_call\|>|<tool_call>")
    special_tokens = (MARKER,)
    markers = (MARKER, "<tool_call>")

    def read(self, start: Match, reader: Reader, calls: CallWriter) -> Parser[None]:
        yield from read_objects(reader, calls)
        yield from reader.accept(CLOSING)

    def render(self, calls: list[Call]) -> str:
        return MARKER + json.dumps([call._asdict() for call in calls], ensure_ascii=False)

    def block_rule(self, tools: dict[str, Signature], parallel: bool, rules: Rules) -> str:
        return list_rule(object_rule(tools, rules), parallel)
