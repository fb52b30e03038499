"""Qwen3-Next and Granite 4: each call is a JSON object between tags."""

import json
from collections.abc import Callable

import msgspec

from lockstep.frontend.tools.base import Call, Format, Schemas, tagged_calls
from lockstep.frontend.tools.objects import object_rules, read_objects


class Hermes(Format):
    openers = ("<tool_call>",)
    markup = ("<tool_call>", "</tool_call>")

    def read(self, text: str, schemas: Schemas) -> list[Call]:
        return read_objects([msgspec.json.decode(call) for call in tagged_calls(text)])

    def write(self, calls: list[Call]) -> str:
        objects = (json.dumps(call._asdict(), ensure_ascii=False) for call in calls)
        return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)

    def grammar(self, schemas: Schemas, several: bool, token: Callable[[str], str]) -> str:
        begin, end = map(token, self.markup)
        more = '("\\n" tagged)*' if several else ""
        lines = [f'start: "\\n\\n"? tagged {more}', f'tagged: {begin} "\\n" call "\\n" {end}']
        return "\n".join(lines + object_rules(schemas))
