"""DeepSeek-V4's tool calls, in DSML: XML-like tags whose names start with a special token."""

import re
from collections.abc import Callable

import msgspec

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import Call, Schemas, ToolFormat, split_elements
from lockstep.frontend.tools.values import (
    is_bare,
    properties,
    render_value,
    rule_with_closing_tag,
    value_rule,
)

MARK = "\uff5cDSML\uff5c"
INVOKE = re.compile(rf'\s*<{MARK}invoke name="([^"]*)">(.*)', re.DOTALL)
PARAMETER = re.compile(rf'\s*<{MARK}parameter name="([^"]*)" string="(true|false)">(.*)', re.DOTALL)


class Dsml(ToolFormat):
    """Each parameter has a `string` attribute, which says whether it is bare text or JSON."""

    start_markers = (f"<{MARK}tool_calls>",)
    special_tokens = (MARK,)

    def parse(self, text: str, schemas: Schemas) -> list[Call]:
        body, closed, _ = text.removeprefix(self.start_markers[0]).partition(f"</{MARK}tool_calls>")
        if not closed:
            raise ValueError("the calls are not closed")
        calls = []
        for call in split_elements(body, f"</{MARK}invoke>", INVOKE):
            arguments = {
                found[1]: found[3] if found[2] == "true" else msgspec.json.decode(found[3])
                for found in split_elements(call[2], f"</{MARK}parameter>", PARAMETER)
            }
            calls.append(Call(call[1], arguments))
        return calls

    def render(self, calls: list[Call]) -> str:
        lines = [self.start_markers[0]]
        for call in calls:
            lines.append(f'<{MARK}invoke name="{call.name}">')
            for key, value in call.arguments.items():
                opening = _opening_tag(key, isinstance(value, str))
                lines.append(f"<{MARK}{opening}{render_value(value)}</{MARK}parameter>")
            lines.append(f"</{MARK}invoke>")
        return "\n".join([*lines, f"</{MARK}tool_calls>"])

    def grammar(self, schemas: Schemas, parallel: bool, token_rule: Callable[[str], str]) -> str:
        # Every line begins with "<". Each rule consumes the "<" of the following line, so that the
        # lexer never has to choose between two lexemes that start alike.
        mark = token_rule(MARK)
        calls: list[str] = []
        rules: list[str] = []
        for name, schema in schemas.items():
            parts = [mark, literal(f'invoke name="{name}">\n<')]
            required = schema.get("required")
            for key, value_schema in properties(schema).items():
                rule, value = f"value{len(rules)}", value_rule(value_schema, schema, MARK[0])
                rules.append(rule_with_closing_tag(rule, value, literal("</")))
                opening = literal(_opening_tag(key, is_bare(value_schema)))
                optional = "" if isinstance(required, list) and key in required else "?"
                parts.append(f'({mark} {opening} {rule} {mark} "parameter>\\n<"){optional}')
            calls.append(" ".join([*parts, f'"/" {mark} "invoke>\\n<"']))
        repeated = "call+" if parallel else "call"
        start = f'start: "\\n\\n"? "<" {mark} "tool_calls>\\n<" {repeated} "/" {mark} "tool_calls>"'
        return "\n".join([start, "call: " + " | ".join(calls), *rules])


def _opening_tag(key: str, string: bool) -> str:
    return f'parameter name="{key}" string="{str(string).lower()}">'
