"""A request's structured output, as the text of a grammar in Lark or GBNF."""

import json
from typing import Any

import llguidance

from lockstep.frontend.errors import ApiError
from lockstep.frontend.http.body import read_object
from lockstep.frontend.openai.schema import Parameters, StructuredOutputs

MAX_GRAMMAR_BYTES = 128 << 10
# One space after a comma or colon and no other: given the choice, small models fill the whole
# answer with white space.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: dict[str, Any]) -> str:
    """A Lark expression for JSON that fits `schema`."""
    return "%json " + json.dumps(schema | {"x-guidance": JSON_STYLE})


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def checked(source: str) -> str:
    if len(source.encode()) > MAX_GRAMMAR_BYTES:
        raise ApiError(f"The schema or grammar is over the limit of {MAX_GRAMMAR_BYTES} bytes.")
    return source


def requested_grammar(body: Parameters) -> str | None:
    asked: list[tuple[str, Any]] = []
    for kind in StructuredOutputs.__struct_fields__:
        values = (
            getattr(body.structured_outputs, kind, None),
            getattr(body, f"guided_{kind}", None),
        )
        asked += [(kind, value) for value in values if value is not None and value is not False]
    if (shape := body.response_format) and shape.type == "json_object":
        asked.append(("json_object", True))
    elif shape and shape.type == "json_schema":
        if not shape.json_schema:
            raise ApiError("`response_format` needs a `json_schema`.", param="response_format")
        asked.append(("json", shape.json_schema.schema))
    if len(asked) > 1:
        raise ApiError("Only one kind of structured output can be asked for at a time.")
    return checked(_source(*asked[0])) if asked else None


def _source(kind: str, value: Any) -> str:
    if kind == "json_object":
        return "start: " + json_rule({"type": "object"})
    if kind == "json":
        schema = read_object(value, "The schema") if isinstance(value, str) else value
        return "start: " + json_rule(schema)
    if kind == "choice":
        return "start: " + " | ".join(map(literal, value))
    if kind == "regex":
        return f"start: /{llguidance.regex_to_lark(value)}/"
    return str(value)
