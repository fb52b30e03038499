"""Turning tokens into reasoning, text and tool calls, however they are split into steps."""

import asyncio
import json
import random

import pytest

from lockstep.config import FrontendConfig
from lockstep.frontend.grammar.validator import GrammarValidator
from lockstep.frontend.http.body import parse_body
from lockstep.frontend.openai.requests import prepare_chat
from lockstep.frontend.openai.schema import ChatRequest
from lockstep.frontend.served_model import ServedModel
from lockstep.frontend.text.chat_template import prepare_tools
from lockstep.frontend.text.tokenizer import Tokenizer
from lockstep.frontend.tools import TOOL_FORMATS
from lockstep.frontend.tools.base import Call
from ranks.leader.protocol import EngineReady
from scheduler.request import RequestOutput
from tests.support.checkpoints import VOCAB
from tests.support.rig import compiler

ARGUMENTS = {"city": {"type": "string"}, "days": {"type": "integer"}, "tags": {"type": "array"}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": {"properties": ARGUMENTS}}},
    {"type": "function", "function": {"name": "now"}},
]
CALLS = [Call("weather", {"city": "12", "days": 3, "tags": ["é", '"<b>"']}), Call("now", {})]


@pytest.fixture(scope="module", params=TOOL_FORMATS)
def model(request, thinker):
    return ServedModel(thinker, FrontendConfig(["m"], tool_call_parser=request.param))


def process(model, text, finish="stop", **fields):
    """Return the merged delta for a model that generates `text`, which no split may change."""
    tokens = model.tokenizer._encode(text, add_special=False)
    if finish == "stop":
        tokens.append(0)  # The end token.
    body = parse_body({"messages": [{"role": "user", "content": "?"}]} | fields, ChatRequest, {})
    results = []
    for seed in range(12):
        rng, at, whole = random.Random(seed), 0, None
        preparing = prepare_chat(body, model, EngineReady(VOCAB, 4096), GrammarValidator(model))
        (processor,) = asyncio.run(preparing).choices
        while not (whole and whole.finish_reason):
            end = at + rng.randint(1, 1 + seed**2)
            reason = finish if end >= len(tokens) else None
            delta = processor.process(RequestOutput("", tokens[at:end], finish_reason=reason))
            if whole:
                whole.extend(delta)
            else:
                whole = delta
            at = end
        results.append(whole)
    assert results == [results[0]] * len(results)
    return results[0]


def calls_of(choice):
    return [Call(name, json.loads(arguments)) for name, arguments in choice.tool_calls]


def test_reasoning_text_and_calls_are_kept_apart(model):
    text = "\n<think>世界 STOP <tool_call></think>\n🙂 <tool x" + model.tool_format.render(CALLS)
    choice = process(model, text, tools=TOOLS, stop="STOP")
    assert (choice.reasoning, choice.text) == ("世界 STOP <tool_call>", "🙂 <tool x")
    assert (calls_of(choice), choice.finish_reason) == (CALLS, "tool_calls")
    assert calls_of(process(model, text, tools=TOOLS, parallel_tool_calls=False)) == CALLS[:1]


def test_what_is_no_valid_call_stays_text(model):
    render = model.tool_format.render
    for text, finish, fields in [
        (render(CALLS)[:-12], "length", {}),
        (render([Call("other", {})]), "stop", {}),
        (render(CALLS), "stop", {"tool_choice": "none"}),
        ("<tool_call>" + "[" * 3000, "stop", {}),
        ("an end like <tool_c", "stop", {}),
    ]:
        choice = process(model, text, finish, tools=TOOLS, **fields)
        assert (choice.text, choice.tool_calls, choice.finish_reason) == (text, [], finish)


def test_a_stop_string_waits_for_min_tokens(model):
    choice = process(model, "a.b.c.d", stop=".", min_tokens=3)
    assert (choice.text, len(choice.tokens)) == ("a.b", 4)


def test_a_token_that_is_part_of_a_character_has_its_own_bytes(model):
    tokens = model.tokenizer._encode("é \n<think>", add_special=False)
    assert list(map(model.tokenizer.token_bytes, tokens)) == [
        b"\xc3",
        b"\xa9",
        b" ",
        b"\n",
        b"<think>",
    ]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "now"}}])
def test_a_formats_grammar_allows_what_it_renders(model, thinker, choice):
    calls = CALLS if choice == "required" else CALLS[1:]
    fields = {"messages": [{"role": "user", "content": "?"}], "tools": TOOLS, "tool_choice": choice}
    _, source = prepare_tools(parse_body(fields, ChatRequest, {}), model)
    grammar = compiler(thinker).compile_now(source)
    for token in [*model.tokenizer._encode(model.tool_format.render(calls), add_special=False), 0]:
        assert grammar.allowed()[token]
        grammar.push(token)
    assert grammar.allowed().sum() < 4


def test_qwens_values_may_be_written_as_python_does():
    text = "<tool_call>\n<function=f>\n<parameter=a>\nTrue\n</parameter>\n<parameter=b>\nTrue\n\n"
    schemas = {"f": {"properties": {"a": {"type": "boolean"}, "b": {"type": "string"}}}}
    calls = TOOL_FORMATS["qwen3_coder"].parse(
        text + "</parameter>\n</function>\n</tool_call>", schemas
    )
    assert calls == [Call("f", {"a": True, "b": "True\n"})]


def test_which_tokens_end_a_line_or_a_sentence(looper):
    tokenizer = Tokenizer(looper)
    texts = {tokenizer.decode([token]) for token in tokenizer.sentence_end_tokens()}
    assert texts == {"\n", ".", "!", "?", *(f"s{number}." for number in range(100))}
