"""Tokens to reasoning, text and calls, at every split into steps."""

import asyncio
import json
import random

import pytest

from lockstep.config import Habits
from lockstep.frontend.grammar.validator import Vetting
from lockstep.frontend.http.body import parse
from lockstep.frontend.openai.requests import prepare_chat
from lockstep.frontend.openai.schema import ChatRequest
from lockstep.frontend.served_model import Profile
from lockstep.frontend.text.chat_template import tool_use
from lockstep.frontend.text.tokenizer import Tokenizer
from lockstep.frontend.tools import FORMATS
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


@pytest.fixture(scope="module", params=FORMATS)
def profile(request, thinker):
    return Profile(thinker, Habits(["m"], tool_call_parser=request.param))


def read(profile, text, finish="stop", **fields):
    """The choice that `text` makes, which must be the same however its tokens come."""
    tokens = profile.tokenizer._encode(text, special=False) + [0] * (finish == "stop")
    body = parse({"messages": [{"role": "user", "content": "?"}]} | fields, ChatRequest, {})
    results = []
    for seed in range(12):
        rng, at, whole = random.Random(seed), 0, None
        (choice,) = asyncio.run(
            prepare_chat(body, profile, EngineReady(VOCAB, 4096), Vetting(profile))
        ).choices
        while not choice.finish:
            end = at + rng.randint(1, 1 + seed**2)
            delta = choice.read(
                RequestOutput(
                    "", tokens[at:end], finish_reason=finish if end >= len(tokens) else None
                )
            )
            whole.extend(delta) if whole else (whole := delta)
            at = end
        results.append(whole)
    assert results == [results[0]] * len(results)
    return results[0]


def calls_of(choice):
    return [Call(name, json.loads(arguments)) for name, arguments in choice.calls]


def test_reasoning_text_and_calls_are_kept_apart(profile):
    text = "\n<think>世界 STOP <tool_call></think>\n🙂 <tool x" + profile.tool_format.write(CALLS)
    choice = read(profile, text, tools=TOOLS, stop="STOP")
    assert (choice.reasoning, choice.text) == ("世界 STOP <tool_call>", "🙂 <tool x")
    assert (calls_of(choice), choice.finish) == (CALLS, "tool_calls")
    assert calls_of(read(profile, text, tools=TOOLS, parallel_tool_calls=False)) == CALLS[:1]


def test_what_is_no_valid_call_stays_text(profile):
    written = profile.tool_format.write
    for text, finish, fields in [
        (written(CALLS)[:-12], "length", {}),
        (written([Call("other", {})]), "stop", {}),
        (written(CALLS), "stop", {"tool_choice": "none"}),
        ("<tool_call>" + "[" * 3000, "stop", {}),
        ("an end like <tool_c", "stop", {}),
    ]:
        choice = read(profile, text, finish, tools=TOOLS, **fields)
        assert (choice.text, choice.calls, choice.finish) == (text, [], finish)


def test_a_stop_string_waits_for_min_tokens(profile):
    choice = read(profile, "a.b.c.d", stop=".", min_tokens=3)
    assert (choice.text, len(choice.tokens)) == ("a.b", 4)


def test_a_token_that_is_part_of_a_character_has_its_own_bytes(profile):
    tokens = profile.tokenizer._encode("é \n<think>", special=False)
    assert list(map(profile.tokenizer.token_bytes, tokens)) == [
        b"\xc3",
        b"\xa9",
        b" ",
        b"\n",
        b"<think>",
    ]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "now"}}])
def test_a_formats_grammar_allows_what_it_writes(profile, thinker, choice):
    calls = CALLS if choice == "required" else CALLS[1:]
    fields = {"messages": [{"role": "user", "content": "?"}], "tools": TOOLS, "tool_choice": choice}
    _, source = tool_use(parse(fields, ChatRequest, {}), profile)
    grammar = compiler(thinker).compile_now(source)
    for token in [*profile.tokenizer._encode(profile.tool_format.write(calls), special=False), 0]:
        assert grammar.allowed()[token]
        grammar.push(token)
    assert grammar.allowed().sum() < 4


def test_qwens_values_may_be_written_as_python_does():
    text = "<tool_call>\n<function=f>\n<parameter=a>\nTrue\n</parameter>\n<parameter=b>\nTrue\n\n"
    schemas = {"f": {"properties": {"a": {"type": "boolean"}, "b": {"type": "string"}}}}
    calls = FORMATS["qwen3_coder"].read(text + "</parameter>\n</function>\n</tool_call>", schemas)
    assert calls == [Call("f", {"a": True, "b": "True\n"})]


def test_which_tokens_end_a_line_or_a_sentence(looper):
    tokenizer = Tokenizer(looper)
    texts = {tokenizer.decode([token]) for token in tokenizer.sentence_end_tokens()}
    assert texts == {"\n", ".", "!", "?", *(f"s{number}." for number in range(100))}
