"""Helpers for the formats that put each argument between tags.

There a string is written bare, without quotes, and any other value as JSON.
"""

import json
from typing import Any

import msgspec

from lockstep.frontend.grammar.build import json_rule, literal

# A string whose schema has only these keywords may be any text.
FREE_TEXT_KEYWORDS = {"type", "description", "title", "default", "examples"}


def properties(schema: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the schema of each of a tool's arguments. A malformed one counts as empty."""
    found = schema.get("properties")
    items = found.items() if isinstance(found, dict) else ()
    return {key: value if isinstance(value, dict) else {} for key, value in items}


def render_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parse_value(text: str, schema: dict[str, Any]) -> object:
    """Decode an argument's text. Text that is not JSON of a suitable type stays a string."""
    if is_bare(schema):
        return text
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError:
        return text
    return value if isinstance(value, str) or not _is_string(schema) else text


def is_bare(schema: dict[str, Any]) -> bool:
    """Return whether the value is a string that is written without quotes."""
    return _is_string(schema) and schema.keys() <= FREE_TEXT_KEYWORDS | {"enum"}


def _is_string(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "string"


def value_rule(schema: dict[str, Any], tool_schema: dict[str, Any], tag_initial: str) -> str:
    """Return the Lark expression for one argument's value.

    A string with constraints, such as a pattern, is generated as quoted JSON so that they are
    enforced. A bare string may not contain "</" followed by `tag_initial`, the first letter of its
    closing tag.
    """
    if _is_string(schema) and schema.keys() <= FREE_TEXT_KEYWORDS:
        return rf"/([^<]|<[^\/]|<\/[^{tag_initial}])*/"
    if is_bare(schema) and isinstance(schema["enum"], list):
        return " | ".join(literal(render_value(option)) for option in schema["enum"])
    return json_rule(
        {key: tool_schema[key] for key in ("$defs", "definitions") if key in tool_schema} | schema
    )


def rule_with_closing_tag(name: str, value: str, closing: str) -> str:
    """Return a Lark rule for a value followed by its closing tag.

    Bare text and its tag must be one lexeme, or the text would consume the start of the tag.
    """
    if value.startswith("/"):
        return f"{name}: {name.upper()}\n{name.upper()}: {value} {closing}"
    return f"{name}: ({value}) {closing}"
