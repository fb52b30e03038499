"""Builds the text of a grammar, in Lark or GBNF, from a request's structured output options."""

import json
from typing import Any

import llguidance

from lockstep.frontend.errors import ApiError
from lockstep.frontend.grammar.checks import WholeSchema
from lockstep.frontend.grammar.schema import CHARACTERS_PER_PART, Schema, WorkBudget
from lockstep.frontend.http.body import parse_json_object
from lockstep.frontend.protocol.options import Json
from lockstep.frontend.protocol.request import GenerationRequest, JsonFormat

MAX_GRAMMAR_BYTES = 128 << 10
KINDS = ("json", "json_object", "regex", "choice", "grammar")
# Models write JSON as they have learnt it, often indented, and a mask that forbids that makes them
# write other keys. White space is bounded, because given the choice small models write only that.
BOUNDED_WHITESPACE = {"whitespace_pattern": r" |\n\n?[ \t]{0,32}"}
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Schema, node: Any, one_line: bool) -> str:
    """Return a Lark expression that matches the JSON that fits `node`, a part of `schema`."""
    leniency = {"lenient": not schema.strict, "coerce_one_of": not schema.strict}
    options = (ONE_LINE if one_line else BOUNDED_WHITESPACE) | leniency
    text = json.dumps(schema.standalone(node) | {"x-guidance": options})
    schema.budget.spend(len(text) // CHARACTERS_PER_PART)
    return f"%json {text}"


def literal(text: str) -> str:
    """Return a Lark expression that matches exactly `text`."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def check_grammar_size(source: str) -> str:
    """Return `source`, or raise an ApiError if it is too large."""
    if len(source.encode()) > MAX_GRAMMAR_BYTES:
        raise ApiError(f"The schema or grammar is over the limit of {MAX_GRAMMAR_BYTES} bytes.")
    return source


def requested_grammar(
    request: GenerationRequest, one_line: bool
) -> tuple[str | None, WholeSchema | None]:
    """Return the grammar that a request asks for, if any, and the schema behind it, if any.

    It can ask through `structured_outputs`, a `guided_*` field or its protocol's JSON format.
    """
    options = request.options
    requested: list[tuple[str, Any]] = []
    for kind in KINDS:
        values = (
            getattr(options.structured_outputs, kind, None),
            getattr(options, f"guided_{kind}", None),
        )
        requested += [(kind, value) for value in values if value is not None and value is not False]
    if request.json_format:
        requested.append(("json", request.json_format))
    if len(requested) > 1:
        raise ApiError("Only one kind of structured output can be requested at a time.")
    if not requested:
        return None, None
    ((kind, value),) = requested
    if not kind.startswith("json"):
        return check_grammar_size(_grammar_source(kind, value)), None
    schema = _schema({"type": "object"} if kind == "json_object" else value)
    source = "start: " + json_rule(schema, schema.root, one_line)
    return check_grammar_size(source), WholeSchema.of(schema)


def _grammar_source(kind: str, value: Any) -> str:
    if kind == "choice":
        return "start: " + " | ".join(map(literal, value))
    if kind == "regex":
        # As in a schema's pattern, \d and \w match only ASCII.
        return f"start: /{llguidance.regex_to_lark(value, 'dw')}/"
    return str(value)


def _schema(value: JsonFormat | Json | str) -> Schema:
    if isinstance(value, str):
        value = parse_json_object(value.encode(), "The schema")
    wanted = value if isinstance(value, JsonFormat) else JsonFormat(value)
    return Schema(wanted.schema, wanted.strict, WorkBudget())
