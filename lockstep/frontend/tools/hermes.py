"""The Hermes format of tool calls, which Qwen3, Qwen3-Next and Granite 4 use."""

import json

from lockstep.frontend.tools.base import Call, CallWriter, ToolFormat
from lockstep.frontend.tools.objects import object_rule, read_objects
from lockstep.frontend.tools.reader import SPACE, Match, Parser, Pattern, Reader
from lockstep.frontend.tools.rules import GAP, Rules
from lockstep.frontend.tools.signature import Signature

CLOSING = Pattern(f"{SPACE}</tool_call>")


class Hermes(ToolFormat):
    """Each call is a JSON object between <tool_call> and </tool_call>."""

    start = Pattern("<tool_call>")
    special_tokens = ("<tool_call>", "</tool_call>")
    markers = ("<tool_call>",)
    one_call_per_block = True

    def read(self, start: Match, reader: Reader, calls: CallWriter) -> Parser[None]:
        yield from read_objects(reader, calls)
        yield from reader.accept(CLOSING)

    def render(self, calls: list[Call]) -> str:
        objects = (json.dumps(call._asdict(), ensure_ascii=False) for call in calls)
        return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)

    def block_rule(self, tools: dict[str, Signature], parallel: bool, rules: Rules) -> str:
        return f"{GAP} {object_rule(tools, rules)} {GAP} {rules.token('</tool_call>')}"
