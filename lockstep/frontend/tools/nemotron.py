"""The tool calls of Nemotron Nano 2 and Llama-Nemotron."""

import json

from lockstep.frontend.tools.base import Call, CallWriter, ToolFormat
from lockstep.frontend.tools.objects import list_rule, object_rule, read_objects
from lockstep.frontend.tools.reader import SPACE, Match, Parser, Pattern, Reader
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.signature import Signature

OPEN, CLOSE = "<TOOLCALL>", "</TOOLCALL>"
CLOSING = Pattern(SPACE + CLOSE)


class Nemotron(ToolFormat):
    """The calls are a JSON list of objects, between two tags."""

    start = Pattern(OPEN)
    special_tokens = (OPEN, CLOSE)
    markers = (OPEN,)

    def read(self, start: Match, reader: Reader, calls: CallWriter) -> Parser[None]:
        yield from read_objects(reader, calls)
        yield from reader.accept(CLOSING)

    def render(self, calls: list[Call]) -> str:
        return OPEN + json.dumps([call._asdict() for call in calls], ensure_ascii=False) + CLOSE

    def block_rule(self, tools: dict[str, Signature], parallel: bool, rules: Rules) -> str:
        return f"{list_rule(object_rule(tools, rules), parallel)} {rules.token(CLOSE)}"
