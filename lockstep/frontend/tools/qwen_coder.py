"""Qwen3.5's tool calls, in the format of Qwen3-Coder."""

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
from lockstep.frontend.tools.values import (
    parse_value,
    properties,
    render_value,
    rule_with_closing_tag,
    value_rule,
)

FUNCTION = re.compile(r"\s*<function=([^>]*)>(.*)</function>\s*", re.DOTALL)
PARAMETER = re.compile(r"\s*<parameter=([^>]*)>\n?(.*)", re.DOTALL)
# The chat template writes earlier calls' values as Python does, and the model follows it.
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}


class QwenCoder(ToolFormat):
    """Each call is a <function> element around <parameter> elements, with one tag on a line."""

    start_markers = ("<tool_call>",)
    special_tokens = ("<tool_call>", "</tool_call>")

    def parse(self, text: str, schemas: Schemas) -> list[Call]:
        return [_parse_call(call, schemas) for call in split_tagged_calls(text)]

    def render(self, calls: list[Call]) -> str:
        lines: list[str] = []
        for call in calls:
            lines += "<tool_call>", f"<function={call.name}>"
            for key, value in call.arguments.items():
                lines += f"<parameter={key}>", render_value(value), "</parameter>"
            lines += "</function>", "</tool_call>"
        return "\n".join(lines)

    def grammar(self, schemas: Schemas, parallel: bool, token_rule: Callable[[str], str]) -> str:
        begin, end = map(token_rule, self.special_tokens)
        calls: list[str] = []
        rules: list[str] = []
        for name, schema in schemas.items():
            parts, required = [begin, literal(f"\n<function={name}>\n")], schema.get("required")
            for key, value_schema in properties(schema).items():
                rule, opening = f"value{len(rules)}", literal(f"<parameter={key}>\n")
                value, closing = value_rule(value_schema, schema, "p"), literal("\n</parameter>\n")
                rules.append(rule_with_closing_tag(rule, value, closing))
                optional = "" if isinstance(required, list) and key in required else "?"
                parts.append(f"({opening} {rule}){optional}")
            calls.append(" ".join([*parts, literal("</function>\n"), end]))
        more_calls = '("\\n" call)*' if parallel else ""
        return "\n".join(
            [f'start: "\\n\\n"? call {more_calls}', "call: " + " | ".join(calls), *rules]
        )


def _parse_call(text: str, schemas: Schemas) -> Call:
    if not (function := FUNCTION.fullmatch(text)):
        raise ValueError("a call names no function")
    matches = split_elements(function[2], "</parameter>", PARAMETER)
    value_schemas, arguments = properties(schemas.get(function[1], {})), {}
    for key, value in (match.groups() for match in matches):
        schema, value = value_schemas.get(key, {}), value.removesuffix("\n")
        if schema.get("type") != "string":
            value = PYTHON_LITERALS.get(value, value)
        arguments[key] = parse_value(value, schema)
    return Call(function[1], arguments)
