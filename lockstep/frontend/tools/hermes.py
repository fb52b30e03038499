"""The Hermes format of tool calls, which Qwen3, Qwen3-Next and Granite 4 use."""

import json
from collections.abc import Callable

import msgspec

from lockstep.frontend.tools.base import Call, Schemas, ToolFormat, split_tagged_calls
from lockstep.frontend.tools.objects import object_rules, parse_objects


class Hermes(ToolFormat):
    """Each call is a JSON object between <tool_call> and </tool_call>."""

    start_markers = ("<tool_call>",)
    special_tokens = ("<tool_call>", "</tool_call>")

    def parse(self, text: str, schemas: Schemas) -> list[Call]:
        return parse_objects([msgspec.json.decode(call) for call in split_tagged_calls(text)])

    def render(self, calls: list[Call]) -> str:
        objects = (json.dumps(call._asdict(), ensure_ascii=False) for call in calls)
        return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)

    def grammar(self, schemas: Schemas, parallel: bool, token_rule: Callable[[str], str]) -> str:
        begin, end = map(token_rule, self.special_tokens)
        more_calls = '("\\n" tagged)*' if parallel else ""
        lines = [f'start: "\\n\\n"? tagged {more_calls}', f'tagged: {begin} "\\n" call "\\n" {end}']
        return "\n".join(lines + object_rules(schemas))
