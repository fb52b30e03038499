"""DeepSeek-V3's tool calls: a name and JSON arguments between special tokens."""

import json

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import NAME, Call
from lockstep.frontend.tools.reader import SPACE, Pattern
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.sections import JsonSectionFormat
from lockstep.frontend.tools.signature import Signature

OPEN, CLOSE, BEGIN, END, SEPARATOR = (
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)


class DeepSeek(JsonSectionFormat):
    """Parses both forms of call, and writes the one that `fenced` selects.

    Before V3.1, the JSON also stands inside a Markdown code fence.
    """

    special_tokens = (OPEN, CLOSE, BEGIN, END, SEPARATOR)
    head = Pattern(
        rf"{SPACE}(?:function{SEPARATOR}(?P<name>{NAME})|(?P<name>{NAME}){SPACE}{SEPARATOR})"
        rf"(?:{SPACE}```(?:json)?)?"
    )
    after_arguments = f"(?:{SPACE}```)?"

    def __init__(self, fenced: bool) -> None:
        super().__init__()
        self._fenced = fenced

    def render(self, calls: list[Call]) -> str:
        parts = []
        for call in calls:
            first, second, last = self._call_texts(call.name)
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            parts.append(f"{BEGIN}{first}{SEPARATOR}{second}{arguments}{last}{END}")
        return OPEN + ("\n" if self._fenced else "").join(parts) + CLOSE

    def block_rule(self, tools: dict[str, Signature], parallel: bool, rules: Rules) -> str:
        _, close, begin, end, separator = map(rules.token, self.special_tokens)
        forms = []
        for name, tool in tools.items():
            first, second, last = (literal(text) if text else "" for text in self._call_texts(name))
            forms.append(f"{first} {separator} {second} {rules.json_object(tool.schema)} {last}")
        call = f"{begin} {rules.one_of(forms)} {end}"
        more_calls = f'("\\n"? {call})*' if parallel else ""
        return f"{call} {more_calls} {close}"

    def _call_texts(self, name: str) -> tuple[str, str, str]:
        """Return the text before the separator, that after it, and that after the arguments."""
        return ("function", f"{name}\n```json\n", "\n```") if self._fenced else (name, "", "")
