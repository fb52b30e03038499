"""GLM-4.5: a name, then tagged keys and values. A string is written bare, anything else as JSON."""

import json
import re
from collections.abc import Callable
from typing import Any

import msgspec

from lockstep.frontend.constraints import json_rule, literal
from lockstep.frontend.tools.format import Call, Format, Schemas

ARGUMENT = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*)", re.DOTALL)
# The keywords of a string's schema that a bare string can be held to.
FREE_TEXT = {"type", "description", "title", "default", "examples"}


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
        *written, rest = text.split("</tool_call>")
        if "<tool_call>" in rest:
            raise ValueError("the last call is not closed")
        calls = []
        for call in written:
            name, tag, body = call.partition("<tool_call>")[2].partition("<arg_key>")
            *pairs, rest = (tag + body).split("</arg_value>")
            matches = [match for pair in pairs if (match := ARGUMENT.fullmatch(pair))]
            if rest.strip() or len(matches) < len(pairs):
                raise ValueError("an argument is malformed")
            known = _properties(schemas.get(name.strip(), {}))
            arguments = {m[1]: _value(m[2], known.get(m[1], {})) for m in matches}
            calls.append(Call(name.strip(), arguments))
        return calls

    def write(self, calls: list[Call]) -> str:
        lines = []
        for call in calls:
            lines.append(f"<tool_call>{call.name}")
            for key, value in call.arguments.items():
                lines += f"<arg_key>{key}</arg_key>", f"<arg_value>{_written(value)}</arg_value>"
            lines.append("</tool_call>")
        return "\n".join(lines)

    def grammar(self, schemas: Schemas, several: bool, token: Callable[[str], str]) -> str:
        begin, end, key_begin, key_end, value_begin, value_end = map(token, self.markup)
        calls: list[str] = []
        rules: list[str] = []
        for name, schema in schemas.items():
            parts, required = [begin, literal(name + "\n")], schema.get("required")
            for key, wanted in _properties(schema).items():
                rules.append(f"value{len(rules)}: {_value_rule(wanted, schema)}")
                optional = "" if isinstance(required, list) and key in required else "?"
                parts.append(
                    f'({key_begin} {literal(key)} {key_end} "\\n" '
                    f'{value_begin} value{len(rules) - 1} {value_end} "\\n"){optional}'
                )
            calls.append(" ".join([*parts, end]))
        more = '("\\n" call)*' if several else ""
        return "\n".join([f'start: "\\n"? call {more}', "call: " + " | ".join(calls), *rules])


def _properties(schema: dict[str, Any]) -> dict[str, dict[str, Any]]:
    found = schema.get("properties")
    items = found.items() if isinstance(found, dict) else ()
    return {key: value if isinstance(value, dict) else {} for key, value in items}


def _written(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _value(text: str, schema: dict[str, Any]) -> object:
    if _is_text(schema) and schema.keys() <= FREE_TEXT | {"enum"}:
        return text
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError:
        return text
    return value if isinstance(value, str) or not _is_text(schema) else text


def _is_text(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "string"


def _value_rule(schema: dict[str, Any], whole: dict[str, Any]) -> str:
    """A string with other conditions is asked for as JSON, in quotes, so that they hold too."""
    if _is_text(schema) and schema.keys() <= FREE_TEXT:
        return r"/([^<]|<[^\/]|<\/[^a])*/"
    if (
        _is_text(schema)
        and schema.keys() <= FREE_TEXT | {"enum"}
        and isinstance(schema["enum"], list)
    ):
        return " | ".join(literal(_written(option)) for option in schema["enum"])
    return json_rule({key: whole[key] for key in ("$defs", "definitions") if key in whole} | schema)
