"""Finds where a text does not fit a client's JSON schema.

A schema's patterns and references can take for ever, so only the validation subprocess calls this.
"""

import json
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import regex
from jsonschema import Draft7Validator, Draft201909Validator, Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import extend
from referencing import Registry

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Any], Errors]
NEWEST, OLDER = Draft202012Validator.VALIDATORS, Draft201909Validator.VALIDATORS
# Older drafts and OpenAPI write these as flags, which the grammar enforces or has no use for.
FLAGS = ("exclusiveMinimum", "exclusiveMaximum", "required")


def misfit(text: str, schema_text: str) -> str | None:
    """Say why the JSON at the start of `text` does not fit, or return None if it does."""
    decoder = json.JSONDecoder(parse_float=Decimal)  # In floats, 0.3 is no multiple of 0.1.
    schema = decoder.decode(schema_text)
    schema.pop("$schema", None)  # It would select a validator that lacks the keywords below.
    try:
        value, _ = decoder.raw_decode(text.lstrip())
    except ValueError:
        return "its JSON is incomplete, because a stop string or a stop token ended it"
    error = best_match(Validator(schema, registry=Registry()).iter_errors(value))
    return error and f"at {error.json_path}, {error.message}"


def _type(validator: Any, types: Any, value: Any, schema: Any) -> Errors:
    if not (value is None and schema.get("nullable") is True):
        yield from NEWEST["type"](validator, types, value, schema)


def _items(validator: Any, items: Any, value: Any, schema: Any) -> Errors:
    draft = OLDER if isinstance(items, list) else NEWEST
    yield from draft["items"](validator, items, value, schema)


def _pattern(validator: Any, pattern: Any, value: Any, schema: Any) -> Errors:
    """As in JavaScript, \\d and \\w match only ASCII, and \\p any letter."""
    flags = 0 if regex.search(r"\\[pP]", pattern) else regex.ASCII
    if isinstance(value, str) and not regex.search(pattern, value, flags):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _unless_absent(name: str, keyword: Keyword) -> Keyword:
    def check(validator: Any, setting: Any, value: Any, schema: Any) -> Errors:
        is_absent = setting is None and name != "const"
        if not (is_absent or (name in FLAGS and isinstance(setting, bool))):
            yield from keyword(validator, setting, value, schema) or ()

    return check


# Clients mix the drafts, and seldom say which they mean.
KEYWORDS = {**Draft7Validator.VALIDATORS, **OLDER, **NEWEST}
KEYWORDS |= {"type": _type, "items": _items, "pattern": _pattern}
Validator = extend(
    Draft202012Validator, {name: _unless_absent(name, each) for name, each in KEYWORDS.items()}
)
