"""An answer that ends with `stop` fits its whole schema, even where no grammar can see to that."""

import json

import pytest

from tests.support.tool_loop import calls

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "?"}]
NUMBERS = {"type": "array", "items": {"type": "integer"}}
OBJECT = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
UNIQUE = NUMBERS | {"uniqueItems": True}
# A schema, a value that fits it, and one that only its grammar allows.
CASES = [
    (UNIQUE, [1, 2], [1, 1, 1]),
    ({"type": "string", "not": {"const": "no"}}, "yes", "no"),
    ({"type": "string", "pattern": "^(?!0)[0-9]{4}$"}, "1234", "0123"),
    (NUMBERS | {"contains": {"const": 7}}, [1, 7], [1]),
    ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1.5, 1),
    (OBJECT | {"dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
    (OBJECT | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"b": 2}, {"a": 1}),
    ({"type": "array", "items": {"$ref": "#/$defs/u"}, "$defs": {"u": UNIQUE}}, [[1]], [[2, 2]]),
]


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


def outcome(server, script, route=CHAT, **fields):
    server.say(script)
    reply = server.http.post(route, json=fields | ({"messages": QUESTION} if route == CHAT else {}))
    return 200 if reply.is_success else (reply.status_code, reply.json()["error"].get("code"))


@pytest.mark.parametrize(("schema", "fits", "unfit"), CASES)
def test_a_misfit_is_an_error(scripted, schema, fits, unfit):
    found = [
        outcome(scripted, json.dumps(value), response_format=formatted(schema))
        for value in (fits, unfit)
    ]
    assert found == [200, (422, "schema_mismatch")]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"guided_json": UNIQUE}),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"json": json.dumps(UNIQUE)}}),
        (
            "/v1/responses",
            {"input": "?", "text": {"format": {"type": "json_schema", "schema": UNIQUE}}},
        ),
    ],
)
def test_however_the_schema_is_given(scripted, route, fields):
    found = [outcome(scripted, text, route, **fields) for text in ("[1, 2]", "[1, 1]")]
    assert found == [200, (422, "schema_mismatch")]


def test_a_stream_ends_with_the_error_and_the_place_instead_of_stop(scripted):
    scripted.say("[[1], [2, 2]]")
    body = {"messages": QUESTION, "stream": True, "response_format": formatted(CASES[-1][0])}
    text = scripted.http.post(CHAT, json=body).text
    assert "schema_mismatch" in text and "at $[1]" in text and '"finish_reason":"stop"' not in text


def test_an_answer_that_is_cut_off_says_length_or_else_is_an_error(scripted):
    asked = {"response_format": formatted(NUMBERS)}
    assert outcome(scripted, "[1, 2]", max_tokens=3, **asked) == 200
    assert outcome(scripted, "[1, 2]", stop=",", **asked) == (422, "schema_mismatch")


def test_a_call_that_is_required_fits_and_a_free_one_need_not(scripted):
    schema = {"type": "object", "properties": {"n": UNIQUE}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    found = [
        outcome(scripted, calls({"n": value}), tools=tools, tool_choice=choice)
        for value, choice in [([1, 2], "required"), ([1, 1], "required"), ([1, 1], "auto")]
    ]
    assert found == [200, (422, "schema_mismatch"), 200]


@pytest.mark.slow
def test_a_pattern_that_would_never_end_fails_alone(scripted):
    schema = {"type": "string", "pattern": "^(?=(a|a|aa)+$)"}
    status, _ = outcome(scripted, json.dumps("a" * 80 + "b"), response_format=formatted(schema))
    assert status in (400, 422)
    assert outcome(scripted, "[1]", response_format=formatted(UNIQUE)) == 200
