"""Declares tools as TypeScript, as Kimi K2.5 was trained to see them.

Its chat template expects this text from the checkpoint's code, and without it falls back on JSON.
"""

import json
import re
from typing import Any

from lockstep.frontend.protocol.options import Json

VARIABLE = "tools_ts_str"
DEFINITION = re.compile(r"#/\$defs/([\w.-]+)")
INDENT = "  "
LISTED_TYPES = {"integer": "number", "object": "{}", "array": "Array<any>"}
BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "integer": ("maximum", "minimum"),
    "number": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


def declare_tools(tools: list[Json]) -> str | None:
    """Return None if a schema has something that the declarations cannot say."""
    try:
        functions = "".join(_function(tool["function"]) for tool in tools)
    except (AttributeError, LookupError, TypeError):
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"


def _function(function: Json) -> str:
    parameters = function.get("parameters", {})
    interfaces = "".join(
        f"{_comment(schema.get('description'), '')}interface {name} {_type(schema, '')}\n"
        for name, schema in sorted(parameters.get("$defs", {}).items())
    )
    signature = f"type {function['name']} = (_: {_object(parameters, '')}) => any;\n"
    return interfaces + _comment(function.get("description"), "") + signature


def _type(schema: Any, indent: str) -> str:
    if isinstance(schema, bool) or not schema:
        return "null" if schema is False else "any"
    if "$ref" in schema:
        if not (name := DEFINITION.fullmatch(schema["$ref"])):
            raise LookupError(schema["$ref"])
        return name[1]
    if "anyOf" in schema:
        return " | ".join(_type(option, indent) for option in schema["anyOf"])
    if "enum" in schema:
        return " | ".join(f'"{v}"' if isinstance(v, str) else str(v) for v in schema["enum"])
    match schema["type"]:
        case "object":
            return _object(schema, indent)
        case "array":
            items, inner = schema.get("items") or {}, indent + INDENT
            if notes := _notes(items, inner):
                return f"Array<\n{notes}{inner}{_type(items, inner)}\n{indent}>"
            return f"Array<{_type(items, indent)}>"
        case names:
            listed = [names] if isinstance(names, str) else names
            return " | ".join(LISTED_TYPES.get(name, name) for name in listed)


def _object(schema: Json, indent: str) -> str:
    """Required keys come first, and both kinds are sorted."""
    properties, required = schema.get("properties", {}), set(schema.get("required", ()))
    inner, fields = indent + INDENT, []
    for key in sorted(properties, key=lambda key: (key not in required, key)):
        value = properties[key]
        notes = _notes(value, inner)
        if isinstance(value, dict) and (default := value.get("default")) is not None:
            is_flag = isinstance(default, bool)  # These are in Python's spelling.
            shown = default if is_flag else json.dumps(default, ensure_ascii=False, sort_keys=True)
            notes += f"{inner}// Default: {shown}\n"
        fields.append(f"{notes}{inner}{key}{'' if key in required else '?'}: {_type(value, inner)}")
    if (others := schema.get("additionalProperties")) is not None:
        fields.append(f"{inner}[k: string]: {'never' if others is False else _type(others, inner)}")
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _notes(schema: Any, indent: str) -> str:
    """Return the comments that give a value's description and its bounds."""
    if isinstance(schema, bool):
        return ""
    is_plain = schema.keys().isdisjoint({"$ref", "anyOf", "enum"})
    keywords = BOUNDS.get(str(schema.get("type")), ()) if is_plain else ()
    bounds = ", ".join(f"{keyword}: {schema[keyword]}" for keyword in keywords if keyword in schema)
    return _comment(schema.get("description"), indent) + _comment(bounds, indent)


def _comment(text: str | None, indent: str) -> str:
    lines = text.split("\n") if text else []
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)
