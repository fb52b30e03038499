"""GLM-4.5's tool calls."""

import re
from collections.abc import Callable

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import (
    Call,
    Schemas,
    ToolFormat,
    split_elements,
    split_tagged_calls,
)
from lockstep.frontend.tools.values import parse_value, properties, render_value, value_rule

ARGUMENT = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*)", re.DOTALL)


class Glm(ToolFormat):
    """Each call is the tool's name, followed by <arg_key> and <arg_value> elements."""

    start_markers = ("<tool_call>",)
    special_tokens = (
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    )

    def parse(self, text: str, schemas: Schemas) -> list[Call]:
        calls = []
        for call in split_tagged_calls(text):
            name, tag, body = call.partition("<arg_key>")
            matches = split_elements(tag + body, "</arg_value>", ARGUMENT)
            value_schemas = properties(schemas.get(name.strip(), {}))
            arguments = {m[1]: parse_value(m[2], value_schemas.get(m[1], {})) for m in matches}
            calls.append(Call(name.strip(), arguments))
        return calls

    def render(self, calls: list[Call]) -> str:
        lines = []
        for call in calls:
            lines.append(f"<tool_call>{call.name}")
            for key, value in call.arguments.items():
                lines += (
                    f"<arg_key>{key}</arg_key>",
                    f"<arg_value>{render_value(value)}</arg_value>",
                )
            lines.append("</tool_call>")
        return "\n".join(lines)

    def grammar(self, schemas: Schemas, parallel: bool, token_rule: Callable[[str], str]) -> str:
        begin, end, key_begin, key_end, value_begin, value_end = map(
            token_rule, self.special_tokens
        )
        calls: list[str] = []
        rules: list[str] = []
        for name, schema in schemas.items():
            parts, required = [begin, literal(name + "\n")], schema.get("required")
            for key, value_schema in properties(schema).items():
                rules.append(f"value{len(rules)}: {value_rule(value_schema, schema, 'a')}")
                optional = "" if isinstance(required, list) and key in required else "?"
                parts.append(
                    f'({key_begin} {literal(key)} {key_end} "\\n" '
                    f'{value_begin} value{len(rules) - 1} {value_end} "\\n"){optional}'
                )
            calls.append(" ".join([*parts, end]))
        more_calls = '("\\n" call)*' if parallel else ""
        return "\n".join([f'start: "\\n"? call {more_calls}', "call: " + " | ".join(calls), *rules])
