"""Builds the text of a grammar, in Lark or GBNF, from a request's structured output options."""

import json
from typing import Any

import llguidance

from lockstep.frontend.errors import ApiError
from lockstep.frontend.http.body import parse_json_object
from lockstep.frontend.openai.schema import GenerationRequest, StructuredOutputs

MAX_GRAMMAR_BYTES = 128 << 10
# The only white space allowed is one space after a comma or a colon. Given the choice, small models
# fill the whole answer with white space.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: dict[str, Any]) -> str:
    """Return a Lark expression that matches the JSON that fits `schema`."""
    return "%json " + json.dumps(schema | {"x-guidance": JSON_STYLE})


def literal(text: str) -> str:
    """Return a Lark expression that matches exactly `text`."""
    return json.dumps(text, ensure_ascii=False)


def check_grammar_size(source: str) -> str:
    """Return `source`, or raise an ApiError if it is too large."""
    if len(source.encode()) > MAX_GRAMMAR_BYTES:
        raise ApiError(f"The schema or grammar is over the limit of {MAX_GRAMMAR_BYTES} bytes.")
    return source


def requested_grammar(body: GenerationRequest) -> str | None:
    """Return the grammar that a request asks for, or None.

    It can ask through `structured_outputs`, a `guided_*` field or `response_format`.
    """
    requested: list[tuple[str, Any]] = []
    for kind in StructuredOutputs.__struct_fields__:
        values = (
            getattr(body.structured_outputs, kind, None),
            getattr(body, f"guided_{kind}", None),
        )
        requested += [(kind, value) for value in values if value is not None and value is not False]
    if (response_format := body.response_format) and response_format.type == "json_object":
        requested.append(("json_object", True))
    elif response_format and response_format.type == "json_schema":
        if not response_format.json_schema:
            raise ApiError("`response_format` needs a `json_schema`.", param="response_format")
        requested.append(("json", response_format.json_schema.schema))
    if len(requested) > 1:
        raise ApiError("Only one kind of structured output can be requested for at a time.")
    return check_grammar_size(_grammar_source(*requested[0])) if requested else None


def _grammar_source(kind: str, value: Any) -> str:
    if kind == "json_object":
        return "start: " + json_rule({"type": "object"})
    if kind == "json":
        schema = parse_json_object(value, "The schema") if isinstance(value, str) else value
        return "start: " + json_rule(schema)
    if kind == "choice":
        return "start: " + " | ".join(map(literal, value))
    if kind == "regex":
        return f"start: /{llguidance.regex_to_lark(value)}/"
    return str(value)
