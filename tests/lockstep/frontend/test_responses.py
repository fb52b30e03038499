"""The Responses API, through OpenAI's client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from lockstep.frontend.openai.responses import store
from lockstep.frontend.openai.responses.endpoint import ResponsesEndpoint
from lockstep.frontend.tenants import Tenant
from tests.support.scripted import FORBIDDEN, ScriptedServer, text_model
from tests.support.templates import HARMONY, TEMPLATES
from tests.support.tool_loop import (
    ARGUMENTS,
    CALLING,
    FAULT,
    FUNCTION,
    calls,
    server_sent_events,
    without_ids,
)

ROUTE = "/v1/responses"
TOOLS = [{"type": "function"} | FUNCTION]
ASK = {"model": "m", "input": "How is it?", "tools": TOOLS}
EVENTS = pydantic.TypeAdapter(list[ResponseStreamEvent])


@pytest.fixture
def create(scripted):
    return lambda **more: scripted.openai.responses.create(**ASK | more)


def test_a_whole_response_is_the_fold_of_its_stream(scripted):
    scripted.say(CALLING, CALLING)
    whole = scripted.http.post(ROUTE, json=ASK).json()
    events = server_sent_events(scripted.http.post(ROUTE, json=ASK | {"stream": True}))
    Response.model_validate(whole)
    EVENTS.validate_python(events)
    assert without_ids(events[-1]["response"]) == without_ids(whole)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    reasoning, message, *made = output = events[-1]["response"]["output"]
    texts = [item["content"][0]["text"] for item in (reasoning, message)]
    texts += [call["arguments"] for call in made]
    assert texts == ["Two cities.", "One moment.", *map(json.dumps, ARGUMENTS)]
    for index, (item, text) in enumerate(zip(output, texts, strict=True)):
        first, *middle, last = (event for event in events if event.get("output_index") == index)
        assert (first["type"], first["item"]["id"]) == ("response.output_item.added", item["id"])
        assert (last["type"], last["item"]) == ("response.output_item.done", item)
        assert {event["item_id"] for event in middle} == {item["id"]}
        deltas = [event["delta"] for event in middle if "delta" in event]
        assert ("".join(deltas), len(deltas) > 3) == (text, True)
    usage = whole["usage"]
    assert usage["input_tokens"] == len(scripted.request.prompt)
    assert usage["output_tokens_details"] == {"reasoning_tokens": len("Two cities.")}


def test_every_way_to_send_the_history_gives_one_prompt(scripted, create):
    scripted.say(CALLING)
    with scripted.openai.responses.stream(**ASK, instructions="Old rule.") as stream:
        first = stream.get_final_response()
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"{number} degrees"}
        for number, call in enumerate(first.output[2:])
    ]
    question = {"role": "user", "content": [{"type": "input_text", "text": ASK["input"]}]}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    prompts = set()
    for history in (
        {"previous_response_id": first.id, "input": results},
        {"input": [question, *(item.to_dict() for item in first.output), *results]},
        {"input": [question, *references, *results]},
    ):
        assert create(instructions="New rule.", **history).output_text == "Hello."
        prompts.add(scripted.prompt)
    (prompt,) = prompts
    turn = "<think>Two cities.</think>One moment." + "".join(map(calls, ARGUMENTS))
    assert (
        f"New rule.<|end|><|turn|>user:How is it?<|end|><|turn|>assistant:{turn}<|end|>" in prompt
    )
    assert prompt.endswith("0 degrees<|end|><|turn|>tool:1 degrees<|end|><|turn|>assistant:\n")
    assert "Old rule." not in prompt


def test_a_response_can_be_read_and_deleted_unless_it_was_not_stored(scripted, create):
    responses, kept, unkept = scripted.openai.responses, create(), create(store=False)
    assert responses.retrieve(kept.id) == kept
    responses.delete(kept.id)
    for gone in (kept.id, unkept.id):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone)
        with pytest.raises(openai.NotFoundError) as caught:
            create(previous_response_id=gone)
        assert caught.value.code == "previous_response_not_found"


def test_the_store_is_bounded_and_keeps_the_conversations_in_use(scripted, create, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 20_000)
    idle, last = create(), create(input="The very first.")
    for _ in range(4):
        for _ in range(3):
            create(input="x" * 1000)
        last = create(previous_response_id=last.id)
    assert "The very first." in scripted.prompt
    with pytest.raises(openai.NotFoundError, match="not stored here"):
        create(previous_response_id=idle.id)


def test_a_stored_conversation_counts_as_a_large_input_and_has_a_limit(scripted, create):
    # The template drops a user's `id`, so these turns are large only in the store.
    turn, last = [{"role": "user", "content": "Hi", "id": "x" * 2_500_000}], None
    for _ in range(2):
        last = create(input=turn, previous_response_id=last).id
    small = json.dumps({"previous_response_id": last}).encode()
    own = scripted.service.store.of(Tenant("key-1", is_admin=True))
    assert ResponsesEndpoint(None, own).input_size(small) > 5_000_000
    with pytest.raises(openai.APIStatusError, match="The stored conversation is over the limit"):
        create(previous_response_id=last)


def test_a_text_format_is_enforced(scripted):
    class Person(pydantic.BaseModel):
        name: str

    scripted.say('<think>Hm.</think>{\n  "name": "Bob"\n}', '{"name": 1}')
    parsed = scripted.openai.responses.parse(model="m", input="Who?", text_format=Person)
    assert parsed.output_parsed == Person(name="Bob")
    with pytest.raises(openai.BadRequestError, match=FORBIDDEN):
        scripted.openai.responses.parse(model="m", input="Who?", text_format=Person)


def test_a_response_that_is_cut_off_is_incomplete(scripted, create):
    scripted.say(calls(ARGUMENTS[0]))
    cut = create(max_output_tokens=43)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (cut.output[0].status, cut.output[0].arguments) == ("incomplete", '{"city": "Oslo,')
    assert create(previous_response_id=cut.id).status == "completed"


def test_a_fault_in_a_stream_is_loud(scripted, create):
    scripted.say(("Hel", FAULT), ("Hel", FAULT))
    events = server_sent_events(scripted.http.post(ROUTE, json=ASK | {"stream": True}))
    error, failed = EVENTS.validate_python(events)[-2:]
    assert (error.code, failed.response.error.message) == ("verdict_mismatch", FAULT.message)
    with pytest.raises(openai.APIError, match="Rank 1"):
        list(create(stream=True))


def test_what_a_coding_agent_sends(scripted, create):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark"}}
    patch["format"]["definition"] = 'start: "*** Begin"'
    namespace = {"type": "namespace", "name": "maps", "description": "", "tools": TOOLS}
    request = {
        "tools": [patch, namespace, {"type": "web_search"}],
        "input": [{"role": "developer", "content": "Sandbox."}, {"role": "user", "content": "Go."}],
        "instructions": "Be careful.",
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "prompt_cache_key": "abc",
    }
    scripted.say(calls({"input": '*** "a"\n'}, name="patch") + calls({}, name="maps.weather"))
    custom, function = create(**request).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", '*** "a"\n')
    assert (function.namespace, function.name) == ("maps", "weather")
    assert "*** Begin" in scripted.prompt
    done = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Applied."}
    create(**request | {"input": [*request["input"], custom, function, done]})
    assert calls({"input": '*** "a"\n'}, name="patch") in scripted.prompt
    assert "<function=maps.weather>" in scripted.prompt


@pytest.mark.parametrize(
    ("choice", "has_grammar", "num_calls"),
    [
        ("none", False, 0),
        ("required", True, 1),
        ({"type": "function", "name": "weather"}, True, 1),
        ({"type": "allowed_tools", "mode": "auto", "tools": []}, False, 0),
        ({"type": "allowed_tools", "mode": "required", "tools": TOOLS}, True, 1),
    ],
)
def test_tool_choice(scripted, create, choice, has_grammar, num_calls):
    scripted.say(calls(ARGUMENTS[0]))
    types = [item.type for item in create(tool_choice=choice).output]
    assert bool(scripted.request.sampling.grammar) == has_grammar
    assert types == ["function_call" if num_calls else "message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": []}, "`input` is empty"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"content": "x"}]}, "needs `role`"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "not stored here"),
        ({"background": True}, "`background` is not supported"),
        ({"conversation": "conv_1"}, "`conversation` is not supported"),
        ({"top_logprobs": 2}, "`top_logprobs` is not supported"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs a `schema`"),
        ({"tool_choice": {"type": "function", "name": "other"}}, "not in `tools`"),
        ({"input": "x" * 30_000, "truncation": "auto"}, "maximum context length is"),
    ],
)
def test_a_refusal_names_its_cause(create, fields, cause):
    with pytest.raises((openai.BadRequestError, openai.NotFoundError), match=cause):
        create(**fields)


PATCH = '*** Begin Patch\n-say("a")\n+say("{b}\\n")\n*** End Patch'
TO_PATCH = "<|channel|>commentary to=functions.apply_patch<|message|>"


@pytest.mark.parametrize(
    ("name", "script"),
    [
        (
            "hermes",
            f'<tool_call>{{"name": "apply_patch", "arguments": {json.dumps(given)}}}</tool_call>',
        )
        for given in ({"input": PATCH}, {"patch": PATCH}, PATCH)
    ]
    + [
        ("qwen3_coder", "</think>" + calls({"patch": PATCH}, name="apply_patch")),
        (
            "qwen3_coder",
            f"</think><tool_call>\n<function=apply_patch>\n{PATCH}\n</function>\n</tool_call>",
        ),
        ("glm45", f"<tool_call>apply_patch\n{PATCH}\n</tool_call>"),
        ("gpt_oss", f"{TO_PATCH}{PATCH}<|call|>"),
        ("gpt_oss", f"{TO_PATCH}{json.dumps({'patch': PATCH})}<|call|>"),
    ],
)
def test_a_custom_tool_gets_its_text_however_the_model_wraps_it(tmp_path, name, script):
    made = text_model(
        tmp_path, TEMPLATES.get(name, HARMONY), name if name == "gpt_oss" else "qwen3_moe"
    )
    asked = {"input": "Fix it.", "tools": [{"type": "custom", "name": "apply_patch"}]}
    with ScriptedServer(*made) as server:
        server.say(script, script)
        whole = server.http.post(ROUTE, json=asked).json()
        events = server_sent_events(server.http.post(ROUTE, json=asked | {"stream": True}))
    for (call,) in (whole["output"], events[-1]["response"]["output"]):
        assert (call["type"], call["input"].rstrip("\n")) == ("custom_tool_call", PATCH)
