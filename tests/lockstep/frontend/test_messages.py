"""The Messages API, through Anthropic's client."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.support.scripted import NUM_CACHED
from tests.support.tool_loop import (
    ARGUMENTS,
    CALLING,
    FAULT,
    SCHEMA,
    calls,
    server_sent_events,
    without_ids,
)

ROUTE = "/v1/messages"
CACHED = {"cache_control": {"type": "ephemeral"}}
TOOLS = [{"name": "weather", "description": "The weather now.", "input_schema": SCHEMA} | CACHED]
QUESTION = {"role": "user", "content": "How is it?"}
ASK = {"model": "m", "max_tokens": 1000, "messages": [QUESTION], "tools": TOOLS}


@pytest.fixture
def create(scripted):
    return lambda **more: scripted.anthropic.messages.create(**ASK | more)


@pytest.mark.parametrize("max_tokens", [1000, 70])
def test_a_whole_message_is_the_clients_fold_of_its_stream(scripted, max_tokens):
    ask = ASK | {"max_tokens": max_tokens}
    scripted.say(CALLING, CALLING, CALLING)
    whole = scripted.http.post(ROUTE, json=ask).json()
    Message.model_validate(whole)
    with scripted.anthropic.messages.stream(**ask) as stream:
        assert without_ids(stream.get_final_message().model_dump()) == without_ids(whole)
    assert whole["stop_reason"] == ("tool_use" if max_tokens == 1000 else "max_tokens")

    events = server_sent_events(scripted.http.post(ROUTE, json=ask | {"stream": True}))
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    outline = [event["type"] for event in events if event["type"] != "content_block_delta"]
    blocks = ["content_block_start", "content_block_stop"] * len(whole["content"])
    assert outline == ["message_start", *blocks, "message_delta", "message_stop"]
    assert sum("partial_json" in event.get("delta", ()) for event in events) > 3


def test_a_whole_tool_loop_with_thinking(scripted, create):
    billing = {"type": "text", "text": "x-anthropic-billing-header: cch=1f2e3;"}
    asked = {"thinking": {"type": "enabled", "budget_tokens": 500}}
    asked["system"] = [billing, {"type": "text", "text": "Be kind."} | CACHED]
    scripted.say(CALLING)
    first = create(**asked, metadata={"user_id": "u"})
    thinking, text, *uses = first.content
    assert (thinking.thinking, text.text) == ("Two cities.", "One moment.")
    assert [(use.name, use.input) for use in uses] == [("weather", each) for each in ARGUMENTS]
    assert scripted.request.sampling.reasoning.max_tokens == 500

    results = [
        {"type": "tool_result", "tool_use_id": uses[1].id, "content": "No map.", "is_error": True},
        {
            "type": "tool_result",
            "tool_use_id": uses[0].id,
            "content": [{"type": "text", "text": "3"}],
        },
        {"type": "text", "text": "Hurry."},
    ]
    asked["messages"] = [
        QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    second = create(**asked)
    assert (second.content[0].text, second.stop_reason) == ("Hello.", "end_turn")
    assert scripted.prompt.split("<|end|><|turn|>")[1:] == [
        "system:Be kind.",
        "user:How is it?",
        "assistant:<think>Two cities.</think>One moment." + "".join(map(calls, ARGUMENTS)),
        "tool:3",
        "tool:Error: No map.",
        "user:Hurry.",
        "assistant:\n",
    ]
    counted = scripted.anthropic.messages.count_tokens(model="m", tools=TOOLS, **asked)
    uncached, cached = second.usage.input_tokens, second.usage.cache_read_input_tokens
    assert (counted.input_tokens, cached) == (uncached + NUM_CACHED, NUM_CACHED)
    assert counted.input_tokens == len(scripted.request.prompt)


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_tool_runner_sends_the_whole_history_when_no_thread_is_kept(scripted, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The weather now."""
        return f"Snow in {city}."

    scripted.say(*map(calls, [*ARGUMENTS, {"city": "Rome"}]), "Cold.")
    asked = ASK | {"tools": [weather], "stream": stream, "max_iterations": 4}
    last = scripted.anthropic.beta.messages.tool_runner(**asked).until_done()
    assert last.content[0].text == "Cold."
    assert all(text in scripted.prompt for text in ("How is it?", "in Oslo", "in Bern", "in Rome"))


def test_thinking_can_be_turned_off_or_hidden(scripted, create):
    create(thinking={"type": "disabled"})
    assert scripted.prompt.endswith("</think>\n\n")
    scripted.say("<think>Hm.</think>Four.")
    (block,) = create(thinking={"type": "adaptive", "display": "omitted"}).content
    assert block.text == "Four."


def test_a_last_message_of_the_assistant_is_continued(scripted, create):
    scripted.say(" pear. And")
    begun = {"role": "assistant", "content": "A ripe"}
    reply = create(messages=[QUESTION, begun], stop_sequences=["!", ". "])
    assert scripted.prompt.endswith("A ripe")
    assert (reply.content[0].text, reply.stop_sequence) == (" pear", ". ")
    assert reply.stop_reason == "stop_sequence"


def test_an_answer_ends_with_the_context_whatever_max_tokens_says(scripted, create):
    reply = create(messages=[{"role": "user", "content": "x" * 19_977}], tools=[])
    assert (reply.content[0].text, reply.stop_reason) == ("Hell", "model_context_window_exceeded")


def test_tool_choice_and_output_format_are_enforced(scripted, create):
    for fields, script, expected in [
        ({"tool_choice": {"type": "any"}}, calls(*ARGUMENTS), ["tool_use"] * 2),
        ({"tool_choice": {"type": "tool", "name": "weather"}}, calls(ARGUMENTS[0]), ["tool_use"]),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
            '{"city": "Oslo"}',
            ["text"],
        ),
    ]:
        scripted.say(script)
        assert [block.type for block in create(**fields).content] == expected
        assert scripted.request.sampling.grammar
    scripted.say(calls(*ARGUMENTS))
    assert len(create(tool_choice={"type": "auto", "disable_parallel_tool_use": True}).content) == 1


def test_a_fault_in_a_stream_is_loud(scripted, create):
    scripted.say(("Hel", FAULT))
    with pytest.raises(anthropic.APIStatusError, match="Rank 1"):
        list(create(stream=True))


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
PDF = {"type": "document", "source": {"type": "base64", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "status", "kind", "cause"),
    [
        ({"max_tokens": None}, 400, "invalid_request_error", "`max_tokens` is required"),
        ({"messages": [QUESTION | {"content": [IMAGE]}]}, 400, "invalid_request_error", "image"),
        ({"messages": [QUESTION | {"content": [PDF]}]}, 400, "invalid_request_error", "document"),
        ({"mcp_servers": [{}]}, 400, "invalid_request_error", "`mcp_servers`"),
        ({"system": "x" * 99_000}, 400, "invalid_request_error", "prompt is too long"),
        ({"model": "other"}, 404, "not_found_error", "`other` does not exist"),
        ({"system": "x" * (4 << 20)}, 413, "request_too_large", "limit"),
    ],
)
def test_errors_have_anthropics_form(scripted, fields, status, kind, cause):
    response = scripted.http.post(ROUTE + "?beta=true", json=ASK | fields)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert cause in body["error"]["message"]
    assert response.headers["request-id"] == response.headers["x-request-id"]


def test_the_key_may_come_in_either_header(scripted):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        scripted.anthropic.with_options(api_key="other").messages.create(**ASK)
    headers = {"x-api-key": "other", "authorization": "Bearer key"}
    assert scripted.http.post(ROUTE, json=ASK, headers=headers).is_success
