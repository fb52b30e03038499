"""DeepSeek-V3's tool calls: a name and JSON arguments between special tokens."""

import json

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import NAME, Call, CallWriter, ToolFormat
from lockstep.frontend.tools.objects import read_arguments
from lockstep.frontend.tools.reader import SPACE, Match, Parser, Pattern, Reader
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.signature import Signature

OPEN, CLOSE, BEGIN, END, SEPARATOR = (
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)
CALL_START, BLOCK_END = Pattern(SPACE + BEGIN), Pattern(SPACE + CLOSE)
HEAD = Pattern(
    rf"{SPACE}(?:function{SEPARATOR}(?P<name>{NAME})|(?P<name>{NAME}){SPACE}{SEPARATOR})"
    rf"(?:{SPACE}```(?:json)?)?"
)
CALL_END = Pattern(f"(?:{SPACE}```)?(?:{SPACE}{END})?")


class DeepSeek(ToolFormat):
    """Parses both forms of call, and writes the one that `fenced` selects.

    Before V3.1, the JSON also stands inside a Markdown code fence.
    """

    start = Pattern(f"{OPEN}|{BEGIN}")
    special_tokens = (OPEN, CLOSE, BEGIN, END, SEPARATOR)
    markers = (OPEN,)
    loose_starts = (BEGIN,)

    def __init__(self, fenced: bool) -> None:
        self._fenced = fenced

    def read(self, start: Match, reader: Reader, calls: CallWriter) -> Parser[None]:
        if start[0] == OPEN:
            yield from reader.expect(CALL_START)
        while True:
            yield from read_arguments((yield from reader.expect(HEAD))["name"], reader, calls)
            yield from reader.accept(CALL_END)
            reader.record()
            if not (yield from reader.accept(CALL_START)):
                break
        yield from reader.accept(BLOCK_END)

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
