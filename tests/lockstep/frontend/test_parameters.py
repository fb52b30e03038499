"""What becomes of each kind of parameter, what the log says, and the limits on a body."""

import asyncio
import json
import random
import socket
import threading
from contextlib import ExitStack
from functools import reduce
from typing import Annotated, Literal

import pydantic
import pytest
from openai.types.chat import ChatCompletion
from structlog.contextvars import merge_contextvars
from structlog.testing import capture_logs

from lockstep.frontend.errors import ApiError
from lockstep.frontend.grammar.schema import MAPPING_KEYWORDS, PLAIN_KEYWORDS, SCHEMA_KEYWORDS
from lockstep.frontend.protocol.request import Conversation, Tool
from lockstep.frontend.tools.plan import plan_output
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.workers import MAX_SMALL_BYTES, Workers
from tests.support.processes import wait_for
from tests.support.scripted import ScriptedServer, text_model
from tests.support.tool_loop import ARGUMENTS, CALLING, FUNCTION, calls

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
QUESTION = {"role": "user", "content": "a private word"}
TOOL = {"type": "function", "function": FUNCTION}
ASK = {"messages": [QUESTION]}
CACHED = {"cache_control": {"type": "ephemeral"}}
HEAVY_CALL = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * 300_000})}}
ORDINARY = [
    {"reasoning_effort": "low"},
    {"max_tokens": 4.0, "temperature": "0.5", "stop": "null"},
    {"prompt_cache_key": "k", "safety_identifier": "s", "service_tier": "auto", "store": True},
    {"verbosity": "low", "modalities": ["text"], "priority": 0, "top_p": 0, "bad_words": []},
    {"stream": True, "stream_options": {"include_obfuscation": False}},
    {"thinking_token_budget": -1, "best_of": 1, "length_penalty": 1.0, "colour": None},
    {"messages": [QUESTION | CACHED | {"provider_specific_fields": {"a": 1}}]},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"} | CACHED]}]},
    {"tools": [TOOL | CACHED | {"function": FUNCTION | {"examples": []}}]},
    {
        "tools": [TOOL],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [TOOL]},
        },
    },
]


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    settings = {
        "strict_parameters": True,
        "allowed_origins": ["https://app.test"],
        "disable_access_log_for_endpoints": ["/tokenize"],
        "disable_any_whitespace": True,
        "override_generation_config": {"temperature": 0.25, "max_new_tokens": 77},
    }
    with ScriptedServer(
        *text_model(tmp_path_factory.mktemp("strict"), **settings), "key"
    ) as server:
        yield server


def error_of(response):
    return response.status_code, response.json()["error"]["code"], response.json()["error"]["param"]


@pytest.mark.parametrize("fields", ORDINARY)
def test_what_clients_send_is_taken_even_by_a_strict_server(strict, fields):
    assert strict.http.post(CHAT, json=ASK | fields).status_code == 200


def test_an_unknown_parameter_is_logged_once_or_refused(scripted, strict):
    unknown = {"colour": "red", "stream_options": {"shape": 1}, "a private\nword": 1}
    with capture_logs() as logs:
        for _ in range(2):
            assert scripted.http.post(CHAT, json=ASK | unknown).status_code == 200
    names = [line["parameter"] for line in logs if "parameter" in line]
    assert names == ["colour", "stream_options.shape", "(not a name)"]
    refused = strict.http.post(CHAT, json=ASK | unknown)
    assert error_of(refused) == (400, "unsupported_parameter", "colour")


@pytest.mark.parametrize(
    "fields",
    [
        {"best_of": 2},
        {"echo": True},
        {"modalities": ["text", "audio"]},
        {"functions": [FUNCTION]},
        {"chat_template": "x"},
        {"json_schema": {"type": "object"}},
        {"structured_outputs": {"structural_tag": "{}"}},
    ],
)
def test_a_known_parameter_that_would_change_the_answer_is_refused(scripted, fields):
    status, code, param = error_of(scripted.http.post(CHAT, json=ASK | fields))
    assert (status, code, param.partition(".")[0]) == (400, "unsupported_parameter", *fields)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"truncate_prompt_tokens": 4}, "cdef"),
        ({"truncate_prompt_tokens": 4, "truncation_side": "right"}, "ab a"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 19_997}, "def"),
    ],
)
def test_a_prompt_can_be_truncated(scripted, fields, expected):
    text = "ab " * 20_000 + "cdef"
    for prompt in (text, scripted.model.tokenizer.encode(text)):
        reply = scripted.http.post(COMPLETIONS, json={"prompt": prompt, "echo": True} | fields)
        assert reply.json()["choices"][0]["text"] == expected + "Hello."


@pytest.mark.parametrize("route", [CHAT, "/v1/responses", "/v1/messages"])
def test_shared_parameters_reach_the_engine_in_every_protocol(scripted, route):
    body = {"input": "Hi"} if route == "/v1/responses" else ASK
    scripted.http.post(route, json=body | {"max_tokens": 9, "priority": -3, "bad_words": ["no"]})
    words = map(scripted.model.tokenizer.decode, scripted.request.sampling.bad_words)
    assert (scripted.request.priority, list(words)) == (-3, ["no", " no"])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"max_new_tokens": 3}, {"max_tokens": 3}),
        ({"n_predict": 3, "max_tokens": 3}, {"max_tokens": 3}),
        ({"stop_sequences": ["ll"]}, {"stop": ["ll"]}),
        ({"min_new_tokens": 2, "repeat_penalty": 2}, {"min_tokens": 2, "repetition_penalty": 2}),
    ],
)
def test_other_servers_names_have_their_meaning(strict, theirs, ours):
    def effect(fields):
        reply = strict.http.post(CHAT, json=ASK | {"seed": 1} | fields).json()
        return reply["choices"], strict.request.max_tokens, strict.request.sampling

    assert effect(theirs) == effect(ours) != effect({})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_new_tokens": 3, "max_tokens": 4}, "means `max_tokens`, so give only one"),
        ({"temprature": 0}, "Did you mean `temperature`"),
        ({"maxTokens": 3}, "Did you mean `max_tokens`"),
        ({"do_sample": False}, "`do_sample` is not supported"),
        ({"typical_p": 0.5}, "`typical_p` is not supported"),
        ({"extra_body": {"top_k": 1}}, "`extra_body` is not supported"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "function_call"),
    ],
)
def test_what_was_surely_meant_to_count_is_not_ignored(scripted, fields, cause):
    reply = scripted.http.post(CHAT, json=ASK | fields)
    assert (reply.status_code, cause in reply.text) == (400, True), reply.text


def test_under_fcfs_no_request_can_overtake(tmp_path):
    with ScriptedServer(*text_model(tmp_path)) as server:
        server.engine.limits.scheduling_policy = "fcfs"
        assert server.http.post(CHAT, json=ASK | {"priority": 0}).status_code == 200
        assert error_of(server.http.post(CHAT, json=ASK | {"priority": -1})) == (
            400,
            None,
            "priority",
        )


def test_token_ids_and_the_reason_for_a_stop_are_returned_as_vllm_returns_them(scripted):
    asked = {"return_token_ids": True}
    whole = scripted.http.post(CHAT, json=ASK | asked).json()
    assert whole["prompt_token_ids"] == scripted.request.prompt
    first = scripted.http.post(CHAT, json=ASK | asked | {"stream": True}).text.split("\n")[0]
    assert json.loads(first[6:])["prompt_token_ids"] == scripted.request.prompt
    text = scripted.http.post(COMPLETIONS, json=asked | {"prompt": [5, 6], "stop": "lo"}).json()
    assert (text["choices"][0]["prompt_token_ids"], text["choices"][0]["stop_reason"]) == (
        [5, 6],
        "lo",
    )


def test_all_of_generation_config_is_honoured_refused_or_passed_over(tmp_path):
    path = tmp_path / "generation_config.json"
    stored = {"do_sample": False, "temperature": 0.6, "suppress_tokens": [7], "stop_strings": "ll"}
    path.write_text(json.dumps(stored | {"num_beams": 1, "transformers_version": "5"}))
    for how, expected in [("auto", (0, [[7]], "He")), ("vllm", (1, [], "Hello."))]:
        with ScriptedServer(*text_model(tmp_path, generation_config=how)) as server:
            text = server.http.post(CHAT, json=ASK).json()["choices"][0]["message"]["content"]
            sampling = server.request.sampling
            assert (sampling.temperature, sampling.bad_words, text) == expected
    path.write_text('{"no_repeat_ngram_size": 3}')
    with pytest.raises(ValueError, match="sets no_repeat_ngram_size, which is not supported"):
        text_model(tmp_path)


def test_a_request_is_dropped_if_its_client_leaves_while_it_waits_to_be_read(scripted, monkeypatch):
    waiting, release = threading.Event(), threading.Event()
    monkeypatch.setattr(
        scripted.service, "check_model", lambda _: waiting.set() or release.wait(60)
    )
    data, before = json.dumps(ASK), len(scripted.engine.requests)
    head = f"POST {CHAT} HTTP/1.1\r\nhost: a\r\nx-api-key: key\r\ncontent-length: {len(data)}"
    with capture_logs() as logs, ExitStack() as stack:
        stack.callback(release.set)
        with socket.create_connection(("127.0.0.1", scripted.http.base_url.port), 30) as connection:
            connection.sendall(f"{head}\r\n\r\n{data}".encode())
            assert waiting.wait(30)
        wait_for(lambda: [line["status"] for line in logs] == [408], 10)
    assert len(scripted.engine.requests) == before


def test_the_servers_defaults_apply_unless_a_request_says_otherwise(strict):
    pretty = '{\n  "a": 1\n}'
    asked = {"response_format": {"type": "json_object"}}
    assert strict.allows(asked, '{"a": 1}', pretty) == [True, False]
    assert (strict.request.sampling.temperature, strict.request.max_tokens) == (0.25, 77)
    strict.http.post(CHAT, json=ASK | {"max_tokens": 99})  # As in vLLM, that one is a limit too.
    assert strict.request.max_tokens == 77
    assert strict.allows(asked | {"structured_outputs": {"disable_any_whitespace": False}}, pretty)[
        0
    ]


def test_a_whole_chat_is_the_clients_fold_of_its_stream(scripted):
    asked = ASK | {"model": "m", "n": 2, "tools": [{"type": "function", "function": FUNCTION}]}
    scripted.say(CALLING, "Four.", CALLING, "Four.")
    whole = scripted.http.post(CHAT, json=asked).json()
    with scripted.openai.chat.completions.stream(**asked) as stream:
        parts = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        folded = stream.get_final_completion()
    assert len(parts) > 15
    for reply in (ChatCompletion.model_validate(whole), folded):
        first, second = (choice.message for choice in reply.choices)
        assert (first.reasoning, first.content) == ("Two cities.", "One moment.")
        assert [json.loads(call.function.arguments) for call in first.tool_calls] == ARGUMENTS
        assert (second.content, second.tool_calls) == ("Four.", None)
        assert [choice.finish_reason for choice in reply.choices] == ["tool_calls", "stop"]
    assert whole["choices"][1]["message"] == {
        "role": "assistant",
        "content": "Four.",
        "refusal": None,
    }


@pytest.mark.parametrize(
    "output", [{"response_format": {"type": "json_object"}}, {"guided_grammar": 'root ::= "{}"'}]
)
def test_tools_and_structured_output_allow_a_call_or_an_answer(scripted, output):
    def reply(script):
        scripted.say(script)
        return scripted.http.post(CHAT, json=ASK | output | {"tools": [TOOL]})

    assert reply(calls(*ARGUMENTS)).json()["choices"][0]["finish_reason"] == "tool_calls"
    assert reply("{}").json()["choices"][0]["message"]["content"] == "{}"
    assert scripted.allows(output | {"tools": [TOOL]}, "Neither.") == [False]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    age: int


def schema_of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


PETS = schema_of(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")])
TAGGED = {
    "oneOf": [{"$ref": f"#/$defs/{name}"} for name in "ab"],
    "$defs": {
        n: {"type": "object", "properties": {"k": {"const": n}}, "required": ["k"]} for n in "ab"
    },
}
RECORD = {"type": "object", "additionalProperties": {"type": "integer"}}
# A schema, a value that fits it, and one that does not.
ENFORCED = [
    (RECORD | {"propertyNames": {"type": "string"}}, {"a": 1}, {"a": "x"}),
    (schema_of(dict[Literal["a", "b"], int]), {"b": 1}, {"c": 1}),
    (RECORD | {"propertyNames": {"pattern": "^x"}}, {"xa": 1}, {"ax": 1}),
    (schema_of(pydantic.FilePath), "/a b", 1),
    (schema_of(set[Literal["a", "b", "c"]]), ["c", "a"], ["a", "a"]),
    (PETS, {"kind": "dog", "age": 1}, {"kind": "dog"}),
    (TAGGED, {"k": "b"}, {"k": "c"}),
    ({"type": "number", "maximum": 1.7976931348623157e308}, 1.5, "x"),
    ({"type": "string", "format": "date"}, "2026-01-02", "soon"),
    ({"$id": "urn:a", "items": {"$ref": "urn:a#/$defs/n"}, "$defs": {"n": {"const": 1}}}, [1], [2]),
]
UNENFORCED = [
    (schema_of(set[int]), [1, 2], ["x"]),
    ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1.5, "x"),
    ({"type": "string", "pattern": "^(?!\\.)[a-z]+$"}, "ab", 1),
    ({"type": "integer", "not": {"const": 1}}, 2, "x"),
    (RECORD | {"propertyNames": {"maxLength": 2}}, {"a": 1}, {"a": "x"}),
]


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize("case", ENFORCED + UNENFORCED)
def test_schemas_as_pydantic_and_zod_write_them(scripted, case, is_strict):
    schema, fits, unfit = case
    named = {"name": "s", "schema": schema, "strict": is_strict}
    asked = ASK | {"response_format": {"type": "json_schema", "json_schema": named}}
    if is_strict and case in UNENFORCED:
        assert error_of(scripted.http.post(CHAT, json=asked)) == (400, "invalid_grammar", None)
    else:
        assert scripted.allows(asked, json.dumps(fits, indent=4), json.dumps(unfit)) == [
            True,
            False,
        ]


def test_white_space_is_bounded_and_digits_are_ascii(scripted):
    for fields, fits, unfit in [
        ({"guided_json": {"type": "object"}}, "{\n" + " " * 32 + "}", "{\n" + " " * 33 + "}"),
        ({"guided_json": {"type": "object"}}, "{\n\n}", "{\n\n\n}"),
        ({"guided_regex": r"\d[\d]"}, "12", "1\u0662"),
        ({"guided_regex": r"[^\W]"}, "e", "é"),
    ]:
        assert scripted.allows(fields, fits, unfit) == [True, False]


def test_a_refusal_is_logged_with_its_id_and_code_and_no_text(strict):
    with capture_logs([merge_contextvars]) as logs:
        for path, body, headers in [
            (COMPLETIONS, {"prompt": "private " * 9999}, {}),
            (CHAT, ASK | {"tool_choice": "private"}, {}),
            (CHAT, ASK, {"x-api-key": "private"}),
            ("/private", {}, {}),
            ("/tokenize", {}, {}),
        ]:
            strict.http.post(path, json=body, headers=headers | {"x-request-id": "job/7"})
    assert [(line["request_id"], line["status"], line["code"]) for line in logs] == [
        ("job/7", 400, "context_length_exceeded"),
        ("job/7", 400, "invalid_request"),
        ("job/7", 401, "invalid_api_key"),
        ("job/7", 404, "not_found"),
    ]
    assert "private" not in str(logs)


def test_only_the_listed_origins_may_call_from_a_browser(scripted, strict):
    def allowed(server, origin):
        asking = {"access-control-request-method": "POST", "origin": origin, "x-api-key": ""}
        asking["access-control-request-headers"] = "authorization, x-stainless-os"
        response = server.http.options(CHAT, headers=asking)
        return response.is_success, response.headers.get("access-control-allow-origin")

    assert allowed(strict, "https://app.test") == (True, "https://app.test")
    assert allowed(strict, "https://other.test") == (False, None)
    assert allowed(scripted, "https://app.test") == (False, None)


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"metadata": {"a": [[]] * 10**6}}, 413, "more than 262144 arrays, objects"),
        ({"messages": [{"role": "assistant", "tool_calls": [HEAVY_CALL]}]}, 413, "262144 brackets"),
        ({"metadata": {"a": '[{\\"' * 500_000}}, 200, "Hello."),
        ({"messages": [{"role": "user", "content": ""}] * 100_000}, 413, "more than 262144"),
        ({"messages": [{"role": "user", "content": ""}] * 30_000}, 400, "has 30000 messages"),
        ({"messages": [{"role": "user", "content": "a " * 2 * 10**6}]}, 400, "has at least 32"),
    ],
)
def test_a_heavy_body_is_refused_before_it_is_read_in_full(scripted, fields, status, cause):
    response = scripted.http.post(CHAT, json=ASK | fields)
    assert (response.status_code, cause in response.text) == (status, True), response.text


def nested(wrap, depth):
    return reduce(lambda schema, _: wrap(schema), range(depth), {})


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


WIDE = {"properties": {str(n): {"type": "integer"} for n in range(300)}}
NAMES = {"enum": [str(n) for n in range(2000)]}
MULTIPLYING = [
    nested(lambda s: {"propertyNames": {"enum": [*"abcd"]}, "additionalProperties": s}, 25),
    {"allOf": [ref("a")] * 1000, "$defs": {"a": WIDE | {"anyOf": [{}] * 60}}},
    {"properties": dict.fromkeys(NAMES["enum"], ref("a")), "$defs": {"a": NAMES}},
    {"properties": dict.fromkeys(NAMES["enum"], ref("a")), "$defs": {"a": WIDE}},
    {
        "anyOf": [{"uniqueItems": True, "items": ref("a")}] * 900,
        "$defs": {"a": {"enum": [*"abcde"]}},
    },
]


@pytest.mark.parametrize("schema", MULTIPLYING)
def test_a_schema_whose_references_multiply_its_size_is_refused(scripted, schema):
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    response = scripted.http.post(CHAT, json=ASK | {"tools": [tool], "tool_choice": "required"})
    assert "over 200000 parts" in response.json()["error"]["message"]


@pytest.mark.parametrize("strict_tool", [None, True])
def test_no_malformed_schema_causes_an_internal_error(scripted, strict_tool):
    keywords = [*SCHEMA_KEYWORDS, *MAPPING_KEYWORDS, *PLAIN_KEYWORDS]
    keywords = sorted(
        [*keywords, "$ref", "$id", "$defs", "$anchor", "propertyNames", "uniqueItems"]
    )
    rng = random.Random(0)

    def junk(depth):
        if depth == 0 or rng.random() < 0.3:
            return rng.choice(
                [None, True, False, 1, "", "#", "string", "#/anyOf/0", "http://[", []]
            )
        if rng.random() < 0.3:
            return [junk(depth - 1) for _ in range(2)]
        return {key: junk(depth - 1) for key in rng.sample(keywords, 4)}

    for _ in range(1500):
        tool = Tool("f", None, {key: junk(3) for key in rng.sample(keywords, 4)}, strict_tool)
        rules = Rules(scripted.model.tokenizer.added_token, one_line=False)
        try:
            plan = plan_output(Conversation([], [tool]), None, scripted.model.tool_format, rules)
        except ApiError:
            assert strict_tool
        else:
            assert bool(plan.grammar) == bool(strict_tool)


def test_large_bodies_cannot_use_up_the_room_for_smaller_ones(scripted):
    def status(size):
        return scripted.http.post(CHAT, json=ASK | {"user": "x" * size}).status_code

    def send_all_but_a_byte():
        connection = socket.create_connection(("127.0.0.1", scripted.http.base_url.port), 30)
        head = f"POST {CHAT} HTTP/1.1\r\nhost: a\r\nx-api-key: key\r\ncontent-length: {4 << 20}"
        stack.enter_context(connection).sendall(f"{head}\r\n\r\n".encode() + b" " * ((4 << 20) - 1))

    with ExitStack() as stack:
        wait_for(lambda: send_all_but_a_byte() or status(4_000_000) == 429)
        assert (status(1_000_000), status(1)) == (200, 200)
    wait_for(lambda: status(4_000_000) == 200)


def test_smaller_inputs_overtake_larger_ones_and_cancelled_work_never_runs():
    async def run():
        workers, order, release = Workers(), [], threading.Event()

        def start(name, size):
            return asyncio.create_task(workers.run(lambda: order.append(name), size))

        first = asyncio.create_task(workers.run(lambda: release.wait(30), 4 << 20))
        sizes = {"large": 4 << 20, "left": 1 << 20, "medium": MAX_SMALL_BYTES + 1}
        tasks = {name: start(name, size) for name, size in sizes.items()}
        await start("small", 100)
        tasks.pop("left").cancel()
        release.set()
        await asyncio.gather(first, *tasks.values())
        return order

    assert asyncio.run(asyncio.wait_for(run(), 30)) == ["small", "medium", "large"]
