"""DeepSeek-V4: tags that hold a special token. Each parameter says whether it is a string."""

import re
from collections.abc import Callable

import msgspec

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import Call, Format, Schemas, elements
from lockstep.frontend.tools.values import closed_rule, is_bare, properties, value_rule, written

MARK = "\uff5cDSML\uff5c"
INVOKE = re.compile(rf'\s*<{MARK}invoke name="([^"]*)">(.*)', re.DOTALL)
PARAMETER = re.compile(rf'\s*<{MARK}parameter name="([^"]*)" string="(true|false)">(.*)', re.DOTALL)


class Dsml(Format):
    openers = (f"<{MARK}tool_calls>",)
    markup = (MARK,)

    def read(self, text: str, schemas: Schemas) -> list[Call]:
        body, closed, _ = text.removeprefix(self.openers[0]).partition(f"</{MARK}tool_calls>")
        if not closed:
            raise ValueError("the calls are not closed")
        calls = []
        for call in elements(body, f"</{MARK}invoke>", INVOKE):
            arguments = {
                found[1]: found[3] if found[2] == "true" else msgspec.json.decode(found[3])
                for found in elements(call[2], f"</{MARK}parameter>", PARAMETER)
            }
            calls.append(Call(call[1], arguments))
        return calls

    def write(self, calls: list[Call]) -> str:
        lines = [self.openers[0]]
        for call in calls:
            lines.append(f'<{MARK}invoke name="{call.name}">')
            for key, value in call.arguments.items():
                opening = _opening(key, isinstance(value, str))
                lines.append(f"<{MARK}{opening}{written(value)}</{MARK}parameter>")
            lines.append(f"</{MARK}invoke>")
        return "\n".join([*lines, f"</{MARK}tool_calls>"])

    def grammar(self, schemas: Schemas, several: bool, token: Callable[[str], str]) -> str:
        # Every line begins with "<". Each rule takes the next line's, so no lexeme is in doubt.
        mark = token(MARK)
        calls: list[str] = []
        rules: list[str] = []
        for name, schema in schemas.items():
            parts = [mark, literal(f'invoke name="{name}">\n<')]
            required = schema.get("required")
            for key, wanted in properties(schema).items():
                rule, value = f"value{len(rules)}", value_rule(wanted, schema, MARK[0])
                rules.append(closed_rule(rule, value, literal("</")))
                opening = literal(_opening(key, is_bare(wanted)))
                optional = "" if isinstance(required, list) and key in required else "?"
                parts.append(f'({mark} {opening} {rule} {mark} "parameter>\\n<"){optional}')
            calls.append(" ".join([*parts, f'"/" {mark} "invoke>\\n<"']))
        repeated = "call+" if several else "call"
        start = f'start: "\\n\\n"? "<" {mark} "tool_calls>\\n<" {repeated} "/" {mark} "tool_calls>"'
        return "\n".join([start, "call: " + " | ".join(calls), *rules])


def _opening(key: str, string: bool) -> str:
    return f'parameter name="{key}" string="{str(string).lower()}">'
