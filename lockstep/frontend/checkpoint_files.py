"""Reads a checkpoint's small files. An error names the file, and no code is ever run."""

import ast
import json
from pathlib import Path
from typing import Any


def read_json(path: Path) -> dict[str, Any]:
    """Return a config file's values other than null. A missing file counts as empty."""
    try:
        values = json.loads(path.read_bytes()) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path.name} must hold a JSON object")
    return {key: value for key, value in values.items() if value is not None}


def string_constants(path: Path) -> dict[str, str]:
    """Return the strings that a Python file assigns to names. A missing file has none."""
    try:
        tree = ast.parse(path.read_bytes() if path.exists() else "", path.name)
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{path.name} is not valid Python: {error}") from None
    constants: dict[str, str] = {}
    for node in ast.walk(tree):
        match node:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=value)
            ) if (text := _string(value)) is not None:
                constants.setdefault(name, text)
    return constants


def _string(node: ast.expr | None) -> str | None:
    """Return the value of a string literal, or of `"…".join` over a list of them."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.Call(
            func=ast.Attribute(value=ast.Constant(value=str(separator)), attr="join"),
            args=[ast.List(elts=items) | ast.Tuple(elts=items)],
        ):
            parts = [part for part in map(_string, items) if part is not None]
            return separator.join(parts) if len(parts) == len(items) else None
    return None
