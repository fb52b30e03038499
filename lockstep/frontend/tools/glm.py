"""GLM-4.5: a name, then tagged keys and values."""

import re
from collections.abc import Callable

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import Call, Format, Schemas, elements, tagged_calls
from lockstep.frontend.tools.values import properties, read_value, value_rule, written

ARGUMENT = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*)", re.DOTALL)


class Glm(Format):
    openers = ("<tool_call>",)
    markup = (
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    )

    def read(self, text: str, schemas: Schemas) -> list[Call]:
        calls = []
        for call in tagged_calls(text):
            name, tag, body = call.partition("<arg_key>")
            matches = elements(tag + body, "</arg_value>", ARGUMENT)
            known = properties(schemas.get(name.strip(), {}))
            arguments = {m[1]: read_value(m[2], known.get(m[1], {})) for m in matches}
            calls.append(Call(name.strip(), arguments))
        return calls

    def write(self, calls: list[Call]) -> str:
        lines = []
        for call in calls:
            lines.append(f"<tool_call>{call.name}")
            for key, value in call.arguments.items():
                lines += f"<arg_key>{key}</arg_key>", f"<arg_value>{written(value)}</arg_value>"
            lines.append("</tool_call>")
        return "\n".join(lines)

    def grammar(self, schemas: Schemas, several: bool, token: Callable[[str], str]) -> str:
        begin, end, key_begin, key_end, value_begin, value_end = map(token, self.markup)
        calls: list[str] = []
        rules: list[str] = []
        for name, schema in schemas.items():
            parts, required = [begin, literal(name + "\n")], schema.get("required")
            for key, wanted in properties(schema).items():
                rules.append(f"value{len(rules)}: {value_rule(wanted, schema, 'a')}")
                optional = "" if isinstance(required, list) and key in required else "?"
                parts.append(
                    f'({key_begin} {literal(key)} {key_end} "\\n" '
                    f'{value_begin} value{len(rules) - 1} {value_end} "\\n"){optional}'
                )
            calls.append(" ".join([*parts, end]))
        more = '("\\n" call)*' if several else ""
        return "\n".join([f'start: "\\n"? call {more}', "call: " + " | ".join(calls), *rules])
