"""DeepSeek-V3's tool calls: a name and JSON arguments between special tokens."""

import json
import re
from collections.abc import Callable

import msgspec

from lockstep.frontend.grammar.build import json_rule, literal
from lockstep.frontend.tools.base import Call, Schemas, ToolFormat

OPEN, CLOSE, BEGIN, END, SEPARATOR = (
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)
FENCED = re.compile(r"([^\n]*)\n```json\n(.*)\n```\s*", re.DOTALL)


class DeepSeek(ToolFormat):
    """Parses both forms of call, and writes the one that `fenced` selects.

    Before V3.1, the JSON also stands inside a Markdown code fence.
    """

    start_markers = (OPEN,)
    special_tokens = (OPEN, CLOSE, BEGIN, END, SEPARATOR)

    def __init__(self, fenced: bool) -> None:
        self._fenced = fenced

    def parse(self, text: str, schemas: Schemas) -> list[Call]:
        *closed, rest = text.split(END)
        if BEGIN in rest or CLOSE not in rest:
            raise ValueError("the calls are not closed")
        calls = []
        for call in closed:
            name, _, arguments = call.partition(BEGIN)[2].partition(SEPARATOR)
            if fenced := FENCED.fullmatch(arguments):
                name, arguments = fenced.groups()
            calls.append(Call(name, msgspec.json.decode(arguments, type=dict[str, object])))
        return calls

    def render(self, calls: list[Call]) -> str:
        parts = []
        for call in calls:
            first, second, last = self._call_texts(call.name)
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            parts.append(f"{BEGIN}{first}{SEPARATOR}{second}{arguments}{last}{END}")
        return OPEN + ("\n" * self._fenced).join(parts) + CLOSE

    def grammar(self, schemas: Schemas, parallel: bool, token_rule: Callable[[str], str]) -> str:
        opening, closing, begin, end, separator = map(token_rule, self.special_tokens)
        calls, rules = [], []
        for number, (name, schema) in enumerate(schemas.items()):
            first, second, last = (literal(text) if text else "" for text in self._call_texts(name))
            calls.append(f"{begin} {first} {separator} {second} tool{number} {last} {end}")
            rules.append(f"tool{number}: {json_rule(schema)}")
        more_calls = '("\\n"? call)*' if parallel else ""
        start = f"start: {opening} call {more_calls} {closing}"
        return "\n".join([start, "call: " + " | ".join(calls), *rules])

    def _call_texts(self, name: str) -> tuple[str, str, str]:
        """Return the text before the separator, that after it, and that after the arguments."""
        return ("function", f"{name}\n```json\n", "\n```") if self._fenced else (name, "", "")
