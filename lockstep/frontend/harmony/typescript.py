"""Declares gpt-oss's functions in the TypeScript of OpenAI's `harmony` library, to the byte.

As there, a keyword of the wrong type counts as absent, and what has no `type` is `any`.
"""

import json
from typing import Any

from lockstep.frontend.protocol.options import Json

PLAIN_TYPES = {"number": "number", "integer": "number", "boolean": "boolean"}


def declare_functions(functions: list[Json]) -> str:
    text = "## functions\n\nnamespace functions {\n\n"
    for function in functions:
        text += _comments("", function.get("description", "").splitlines())
        argument = f"_: {_type(function['parameters'], '')}" if function.get("parameters") else ""
        text += f"type {function['name']} = ({argument}) => any;\n\n"
    return text + "} // namespace functions"


def _type(schema: Any, indent: str) -> str:
    if options := _get(schema, "oneOf", list):
        return "".join(
            f"\n{_option(option, _get(option, 'description', str), indent, _json)}"
            for option in options
        )
    if names := _strings(schema, "type"):
        return " | ".join("number" if name == "integer" else name for name in names)
    match kind := _get(schema, "type", str):
        case "object":
            properties = _get(schema, "properties", dict) or {}
            required = set(_strings(schema, "required"))
            fields = (
                _field(key if key in required else f"{key}?", value, indent)
                for key, value in properties.items()
            )
            description = _comments(indent, [_get(schema, "description", str)])
            return f"{description}{{\n{''.join(fields)}{indent}}}"
        case "string":
            return " | ".join(f'"{value}"' for value in _strings(schema, "enum")) or "string"
        case "array":
            return f"{_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
    return PLAIN_TYPES.get(kind, "any")


def _field(label: str, schema: Any, indent: str) -> str:
    title, description = _get(schema, "title", str), _get(schema, "description", str)
    options, default = _get(schema, "oneOf", list), _default(schema, str)
    text = "" if title is None else f"{indent}// {title}\n{indent}//\n"
    examples = []
    if _get(schema, "examples", list):
        examples = ["Examples:", *(f'- "{each}"' for each in _strings(schema, "examples"))]
    if not options:
        value = _nullable(schema, indent + "    ")
        text += _comments(indent, [description, *examples])
        return f"{text}{indent}{label}: {value},{f' // {default}' if default else ''}\n"
    # A description stands once: above the field, unless its first option has the same.
    notes = [_get(option, "description", str) for option in options]
    above = None if notes[0] == description else description
    notes = [None if note == description else note for note in notes]
    notes[0] = notes[0] if above is None else None
    lines = (_option(*each, indent, str) for each in zip(options, notes, strict=True))
    text += _comments(indent, [*examples, above, default])
    return "\n".join([f"{text}{indent}{label}:", *lines, f"{indent},\n"])


def _option(schema: Any, description: str | None, indent: str, show_choice: Any) -> str:
    notes = [note for note in (description, _default(schema, show_choice)) if note is not None]
    line = f"{indent} | {_nullable(schema, indent + '   ')}"
    return f"{line} // {' '.join(notes)}" if notes else line


def _nullable(schema: Any, indent: str) -> str:
    text = _type(schema, indent)
    return f"{text} | null" if _get(schema, "nullable", bool) and "null" not in text else text


def _default(schema: Any, show_choice: Any) -> str | None:
    """`show_choice` writes a default that is one of an `enum` of strings."""
    if not isinstance(schema, dict) or "default" not in schema:
        return None
    if not isinstance(value := schema["default"], str):
        return f"default: {_json(value)}"
    return f"default: {show_choice(value)}" if _get(schema, "enum", list) else f'default: "{value}"'


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _comments(indent: str, lines: list[Any]) -> str:
    return "".join(f"{indent}// {line}\n" for line in lines if line is not None)


def _get(schema: Any, keyword: str, kind: type) -> Any:
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else None


def _strings(schema: Any, keyword: str) -> list[str]:
    return [item for item in _get(schema, keyword, list) or () if isinstance(item, str)]
