"""Qwen3.5: a function's tag around one for each parameter, every tag on a line of its own."""

import re
from collections.abc import Callable

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import Call, Format, Schemas, elements, tagged_calls
from lockstep.frontend.tools.values import closed_rule, properties, read_value, value_rule, written

FUNCTION = re.compile(r"\s*<function=([^>]*)>(.*)</function>\s*", re.DOTALL)
PARAMETER = re.compile(r"\s*<parameter=([^>]*)>\n?(.*)", re.DOTALL)
# The chat template writes earlier calls' values as Python does, and the model follows it.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class QwenCoder(Format):
    openers = ("<tool_call>",)
    markup = ("<tool_call>", "</tool_call>")

    def read(self, text: str, schemas: Schemas) -> list[Call]:
        return [_call(call, schemas) for call in tagged_calls(text)]

    def write(self, calls: list[Call]) -> str:
        lines: list[str] = []
        for call in calls:
            lines += "<tool_call>", f"<function={call.name}>"
            for key, value in call.arguments.items():
                lines += f"<parameter={key}>", written(value), "</parameter>"
            lines += "</function>", "</tool_call>"
        return "\n".join(lines)

    def grammar(self, schemas: Schemas, several: bool, token: Callable[[str], str]) -> str:
        begin, end = map(token, self.markup)
        calls: list[str] = []
        rules: list[str] = []
        for name, schema in schemas.items():
            parts, required = [begin, literal(f"\n<function={name}>\n")], schema.get("required")
            for key, wanted in properties(schema).items():
                rule, opening = f"value{len(rules)}", literal(f"<parameter={key}>\n")
                value, closing = value_rule(wanted, schema, "p"), literal("\n</parameter>\n")
                rules.append(closed_rule(rule, value, closing))
                optional = "" if isinstance(required, list) and key in required else "?"
                parts.append(f"({opening} {rule}){optional}")
            calls.append(" ".join([*parts, literal("</function>\n"), end]))
        more = '("\\n" call)*' if several else ""
        return "\n".join([f'start: "\\n\\n"? call {more}', "call: " + " | ".join(calls), *rules])


def _call(text: str, schemas: Schemas) -> Call:
    if not (function := FUNCTION.fullmatch(text)):
        raise ValueError("a call names no function")
    matches = elements(function[2], "</parameter>", PARAMETER)
    known, arguments = properties(schemas.get(function[1], {})), {}
    for key, value in (match.groups() for match in matches):
        schema, value = known.get(key, {}), value.removesuffix("\n")
        if schema.get("type") != "string":
            value = PYTHON_WORDS.get(value, value)
        arguments[key] = read_value(value, schema)
    return Call(function[1], arguments)
