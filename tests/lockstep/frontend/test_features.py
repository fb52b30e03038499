"""The features that a client of vLLM expects, on two real ranks."""

import json
import re
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.processes import Server, wait_for
from tests.support.rig import plain_tokens, prompt

pytestmark = pytest.mark.slow

KEY = "s3cret"
SAMPLED = {"top_k": 0}  # The checkpoint's default is 1.
HELLO = [{"role": "user", "content": "a private word"}]
TEMPLATE = """\ufeff{% if escape %}{{ ''.__class__.__mro__[1].__subclasses__() }}{% endif %}\r
{% for m in messages %}<|turn|>{{ m.content }}{% for c in m.tool_calls %}\r
{{ c.function.name }}{{ c.function.arguments.unit or c.id }}{% endfor %}{% endfor %}<|turn|>\r
{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}"""


class Reading(pydantic.BaseModel):
    unit: Literal["C", "F"]
    days: int = pydantic.Field(ge=1, le=9)
    windy: bool
    code: str = pydantic.Field(pattern="^[a-c]{2}$")


TOOLS = [openai.pydantic_function_tool(Reading), {"type": "function", "function": {"name": "now"}}]


@pytest.fixture(scope="module")
def server(thinker, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_bytes(TEMPLATE.encode())
    options = (
        f"-tp 2 --enable-expert-parallel --served-model-name tiny alias --chat-template {template} "
        "--enable-auto-tool-choice --tool-call-parser glm45 --reasoning-parser glm45 "
        "--speculative mtp --num-drafts 3"
    )
    with Server(thinker, options, env={"LOCKSTEP_API_KEY": KEY}) as server:
        server.model, server.client.api_key = "tiny", KEY
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server
        assert server.metric("verdict_mismatches_total") == 0
        assert not re.search(f"Traceback|private|{KEY}", server.log)


def chat(server, extra=None, **more):
    more = {"messages": HELLO, "max_tokens": 300, "seed": 1} | more
    return server.client.chat.completions.create(model="alias", extra_body=extra, **more)


def test_the_key_guards_all_but_health_and_metrics(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key=KEY + "x").models.list()
    for route, status in [("/health", 200), ("/metrics", 200), ("/tokenize", 401), ("/v1/x", 401)]:
        assert server.http.get(route, headers={"authorization": b"\xff"}).status_code == status
    assert [card.id for card in server.client.models.list()] == ["tiny", "alias"]


def test_a_request_id_comes_back_and_is_logged_unless_it_is_unsafe(server):
    assert (
        chat(server, max_tokens=1, extra_headers={"x-request-id": "job-7"})._request_id == "job-7"
    )
    wait_for(lambda: "job-7" in [e.get("request_id") for e in server.events("request ended")])
    replaced = server.http.get("/health", headers={"x-request-id": '"><b>'}).headers["x-request-id"]
    assert re.fullmatch("[0-9a-f]{32}", replaced)


def test_defaults_come_from_the_checkpoint(server, glm):
    assert server.tokens(prompt(5), 20, temperature=2) == plain_tokens(glm, prompt(5), 20)


def test_choices_and_prompts_are_independent(server):
    params = {"temperature": 1, "extra": SAMPLED}
    prompts = [prompt(4), prompt(7, seed=1)]
    expected = [server.tokens(ids, 12, seed=5 + n, **params) for ids in prompts for n in range(3)]
    whole = server.complete(prompts, 12, n=3, seed=5, **params)
    assert [(c.index, c.token_ids) for c in whole.choices] == list(enumerate(expected))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (11, 72)
    texts = [""] * 6
    for chunk in server.complete(prompts, 12, n=3, seed=5, stream=True, **params):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]
    assert len(set(texts)) == 6


def test_stop_token_ids_min_tokens_and_bias(server):
    plain = server.tokens(prompt(5), 9)
    stop = {"stop_token_ids": [plain[2]]}
    assert server.tokens(prompt(5), 9, extra=stop) == plain[:3]
    assert plain[2] not in server.tokens(prompt(5), 9, extra=stop | {"min_tokens": 9})
    assert server.tokens(prompt(5), 3, logit_bias={"77": 100}) == [77] * 3


def test_bad_words_and_allowed_tokens_limit_the_answer(server):
    ids = server.http.post("/tokenize", json={"prompt": "ab"}).json()["tokens"]
    limited = {"allowed_token_ids": ids} | SAMPLED
    texts = [
        server.complete([9], 60, temperature=2, seed=1, extra=limited | more).choices[0].text
        for more in ({}, {"bad_words": ["aa", "bbb"]})
    ]
    assert [set(text) for text in texts] == [{"a", "b"}] * 2
    assert [bool(re.search("aa|bbb", text)) for text in texts] == [True, False]


def test_offsets_point_into_an_echo_whose_characters_span_tokens(server):
    (choice,) = server.complete("é世a", 2, echo=True, logprobs=0, logit_bias={"70": 100}).choices
    assert (len(choice.text), choice.logprobs.text_offset) == (5, [0, 0, 1, 1, 1, 2, 3, 4])


def test_echo_gives_a_prompt_the_logprobs_that_generation_gave_it(server):
    first = server.complete("Hi", 8, logprobs=2).choices[0]
    assert first.logprobs.token_logprobs == [
        max(top.values()) for top in first.logprobs.top_logprobs
    ]
    ids = server.http.post("/tokenize", json={"prompt": "Hi"}).json()["tokens"] + first.token_ids
    echoed = server.complete(ids, 0, echo=True, logprobs=2, extra={"prompt_logprobs": 2})
    (choice,) = echoed.choices
    assert choice.text == server.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
    assert choice.logprobs.token_logprobs[0] is choice.prompt_logprobs[0] is None
    assert choice.logprobs.token_logprobs[2:] == first.logprobs.token_logprobs
    assert choice.logprobs.text_offset[:3] == [0, 1, 2]
    assert choice.prompt_logprobs[2][str(ids[2])]["rank"] == 1
    assert echoed.usage.completion_tokens == 0


def test_chat_log_probabilities_are_the_same_streamed(server):
    params = {"logprobs": True, "top_logprobs": 3, "max_tokens": 15}
    whole = chat(server, **params).choices[0].logprobs.content
    chunks = chat(server, **params, stream=True)
    assert [item for chunk in chunks for item in chunk.choices[0].logprobs.content] == whole
    assert all(
        len(item.top_logprobs) == 3 and item.top_logprobs[0].bytes == item.bytes for item in whole
    )


def test_a_salt_keeps_caches_apart(server):
    def cached(salt):
        usage = server.complete(prompt(40, seed=9), 1, extra={"cache_salt": salt}).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in ("a", "b", "", "a")] == [0, 0, 0, 32]


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}-[a-f]{2}/é"}}, r"\d{3}-[a-f]{2}/é"),
        ({"structured_outputs": {"choice": ['say "yes"', "no\n🙂"]}}, 'say "yes"|no\n🙂'),
        ({"structured_outputs": {"grammar": 'root ::= "x=" d d\nd ::= [0-3]'}}, "x=[0-3]{2}"),
        ({"guided_grammar": 'start: "(" /[ab]/ ")"'}, r"\([ab]\)"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"94": 100}}, r"\{\}"),
    ],
)
def test_structured_output(server, extra, pattern):
    for choice in chat(server, SAMPLED | extra, n=4).choices:
        assert re.fullmatch(pattern, choice.message.content)
        assert choice.finish_reason == "stop"


@pytest.mark.parametrize("budget", range(5))
def test_a_schema_holds_wherever_reasoning_ends(server, budget):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    thinking |= {"thinking_token_budget": budget, "min_thinking_tokens": budget}
    reply = server.client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Reading, temperature=0, extra_body=thinking
    )
    message = reply.choices[0].message
    assert isinstance(message.parsed, Reading)
    assert reply.usage.completion_tokens_details.reasoning_tokens == budget
    assert bool(getattr(message, "reasoning", "")) == bool(budget)


CHAIN = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(3000)} | {"3000": {"type": "null"}}


@pytest.mark.parametrize(
    "bad_grammar",
    [{"guided_regex": "a?b*" * 30000}, {"guided_json": {"$ref": "#/$defs/0", "$defs": CHAIN}}],
)
def test_a_grammar_that_would_hang_or_crash_its_compiler_harms_nobody(server, bad_grammar):
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(
            server.http.post, "/v1/completions", json={"prompt": "a"} | bad_grammar
        )
        answered = 0
        while not compiling.done():
            answered += len(server.tokens([3], 2))
    assert "too deep, or takes over 3 s" in compiling.result().json()["error"]["message"]
    assert answered > (10 if "guided_regex" in bad_grammar else 0)
    fresh = uuid.uuid4().hex
    assert chat(server, {"guided_choice": [fresh]}).choices[0].message.content == fresh


def test_required_and_named_calls(server):
    named = {"type": "function", "function": {"name": "Reading"}}
    for choice in chat(server, SAMPLED, tools=TOOLS, tool_choice=named, n=3).choices:
        (call,) = choice.message.tool_calls
        assert Reading.model_validate_json(call.function.arguments)
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)

    params = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 2000, "seed": 3}
    params |= {"model": "tiny", "messages": HELLO, "n": 4, "extra_body": SAMPLED}
    whole = server.client.chat.completions.create(**params)
    with server.client.chat.completions.stream(**params | {"tools": TOOLS[:1]}) as stream:
        streamed = stream.get_final_completion()
    assert max(len(choice.message.tool_calls) for choice in whole.choices) > 1
    for choice in streamed.choices:
        assert all(
            isinstance(c.function.parsed_arguments, Reading) for c in choice.message.tool_calls
        )

    result = {"role": "tool", "tool_call_id": "1", "content": "!"}
    called = streamed.choices[0].message
    history = [{"role": "assistant", "tool_calls": [called.tool_calls[0].model_dump()]}, result]
    tokens = server.http.post("/tokenize", json={"messages": history}).json()["tokens"]
    text = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert f"{called.tool_calls[0].function.parsed_arguments.unit}<|turn|>!" in text


def test_a_template_cannot_leave_its_sandbox(server):
    with pytest.raises(openai.BadRequestError, match="unsafe"):
        chat(server, {"chat_template_kwargs": {"escape": True}})


def test_a_client_that_stops_reading_loses_its_slot(server):
    # The first chunk, with the prompt's log-probabilities, overfills the sockets' buffers.
    body = {"prompt": prompt(2000), "max_tokens": 2000, "ignore_eos": True, "stream": True}
    body |= {"echo": True, "logprobs": 20, "prompt_logprobs": 20, "temperature": 2} | SAMPLED
    data = json.dumps(body).encode()
    head = f"authorization: Bearer {KEY}\r\ncontent-length: {len(data)}\r\nconnection: close"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 60) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n".encode() + data)
        wait_for(lambda: server.metric("num_requests_running") == 1)
        wait_for(lambda: server.metric("num_requests_running") == 0, 120)
        assert b"client_too_slow" in connection.makefile("rb").read()[-400:]
