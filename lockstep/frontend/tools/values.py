"""Arguments between tags: a string is written bare, and anything else as JSON."""

import json
from typing import Any

import msgspec

from lockstep.frontend.grammar.build import json_rule, literal

# The keywords of a string's schema that a bare string can be held to.
FREE_TEXT = {"type", "description", "title", "default", "examples"}


def properties(schema: dict[str, Any]) -> dict[str, dict[str, Any]]:
    found = schema.get("properties")
    items = found.items() if isinstance(found, dict) else ()
    return {key: value if isinstance(value, dict) else {} for key, value in items}


def written(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_value(text: str, schema: dict[str, Any]) -> object:
    if is_bare(schema):
        return text
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError:
        return text
    return value if isinstance(value, str) or not _is_text(schema) else text


def is_bare(schema: dict[str, Any]) -> bool:
    return _is_text(schema) and schema.keys() <= FREE_TEXT | {"enum"}


def _is_text(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "string"


def value_rule(schema: dict[str, Any], whole: dict[str, Any], closer: str) -> str:
    """A string with other conditions is asked for as JSON, in quotes, so that they hold too.

    A bare one may not hold "</" and then the letter `closer`, with which its closing tag begins.
    """
    if _is_text(schema) and schema.keys() <= FREE_TEXT:
        return rf"/([^<]|<[^\/]|<\/[^{closer}])*/"
    if is_bare(schema) and isinstance(schema["enum"], list):
        return " | ".join(literal(written(option)) for option in schema["enum"])
    return json_rule({key: whole[key] for key in ("$defs", "definitions") if key in whole} | schema)


def closed_rule(name: str, value: str, closing: str) -> str:
    """Bare text would take in the start of its closing tag, unless they are one lexeme."""
    if value.startswith("/"):
        return f"{name}: {name.upper()}\n{name.upper()}: {value} {closing}"
    return f"{name}: ({value}) {closing}"
