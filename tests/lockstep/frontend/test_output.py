"""Turning tokens into reasoning, text and tool calls, however they are split into steps."""

import json
import random
from typing import NamedTuple

import msgspec
import pytest

from lockstep.frontend.openai.chat import ChatEndpoint
from lockstep.frontend.openai.schema import ChatRequest
from lockstep.frontend.preprocess import Preprocessor
from lockstep.frontend.protocol.events import CallArguments, CallEnd, CallStart
from lockstep.frontend.text.tokenizer import Tokenizer
from lockstep.frontend.tools import TOOL_FORMATS
from lockstep.frontend.tools.base import Call
from lockstep.ranks.leader.protocol import EngineReady
from lockstep.scheduler.request import RequestOutput
from tests.support.checkpoints import VOCAB
from tests.support.scripted import text_model
from tests.support.templates import TEMPLATES

ARGUMENTS = {"city": {"type": "string"}, "days": {"type": "integer"}, "tags": {"type": "array"}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": {"properties": ARGUMENTS}}},
    {"type": "function", "function": {"name": "now"}},
]
CALLS = [Call("weather", {"city": "12", "days": 3, "tags": ["é", '"<b>"']}), Call("now", {})]
QUESTION = {"role": "user", "content": "?"}


class Answer(NamedTuple):
    text: str
    finish: str = "stop"
    reasoning: str = ""
    calls: list = ()  # An incomplete call has the text of its arguments.


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("plain"), TEMPLATES["hermes"])[0]


@pytest.fixture(params=TOOL_FORMATS)
def model(request, plain, monkeypatch):
    monkeypatch.setattr(plain, "tool_format", TOOL_FORMATS[request.param])
    return plain


def merged_delta(model, text, finish="stop", **fields):
    """Return all that comes of a model's generating `text`, which no split may change."""
    tokens = model.tokenizer.encode(text) + [0] * (finish == "stop")
    body = msgspec.convert({"messages": [QUESTION]} | fields, ChatRequest)
    request = ChatEndpoint(can_think=True).parse(body).request
    prepared = Preprocessor(model, EngineReady(VOCAB, 4096)).prepare(request)
    results = []
    for seed in range(0, 12, 4):
        rng, at, whole = random.Random(seed), 0, None
        (processor,) = prepared.choices("id", prepared.plan.grammar)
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


def calls_in(events):
    calls = []
    for event in events:
        if isinstance(event, CallStart):
            name, arguments = event.name, ""
        elif isinstance(event, CallArguments):
            arguments += event.text
        elif isinstance(event, CallEnd):
            calls.append(Call(name, json.loads(arguments) if event.complete else arguments))
    return calls


def answer(model, text, finish="stop", **fields):
    delta = merged_delta(model, text, finish, **fields)
    return Answer(delta.text, delta.finish_reason, delta.reasoning, calls_in(delta.events) or ())


def test_reasoning_text_and_calls_are_kept_apart(model):
    text = "\n<think>世界 STOP <tool_call></think>\n🙂 <tool x" + model.tool_format.render(CALLS)
    expected = Answer("🙂 <tool x", "tool_calls", "世界 STOP <tool_call>", CALLS)
    assert answer(model, text, tools=TOOLS, stop="STOP") == expected
    assert answer(model, text, tools=TOOLS, parallel_tool_calls=False).calls == CALLS[:1]


def test_text_after_and_between_calls_is_kept(model):
    first, second = (model.tool_format.render([call]) for call in CALLS)
    said = answer(model, f"A. {first}\nB. {second}\n\nC.", tools=TOOLS)
    assert said == Answer("A. B. C.", "tool_calls", "", CALLS)


def test_what_is_no_call_to_a_listed_tool_stays_text(model):
    render = model.tool_format.render
    for text, fields in [
        (render([Call("other", {"a": "b"})]), {}),
        (render(CALLS), {"tool_choice": "none"}),
        ("<tool_call>" + "[" * 3000, {}),
        ("<tool_call>[]", {}),
        ("an end like <tool_c", {}),
    ]:
        assert answer(model, text, tools=TOOLS, **fields) == Answer(text)


def test_a_call_that_is_cut_off_is_left_incomplete(model):
    whole = model.tool_format.render([Call("weather", {"city": "Oslo, Norway"})])
    cut = [Call("weather", '{"city": "Oslo')]
    text = whole[: whole.index(", N")]
    assert answer(model, text, "length", tools=TOOLS) == Answer("", "length", "", cut)
    assert answer(model, whole, tools=TOOLS, stop=", N") == Answer("", "stop", "", cut)


def test_a_call_before_the_end_of_reasoning_counts_if_it_ends_the_reasoning(model):
    first, second = (model.tool_format.render([call]) for call in CALLS)
    for text, expected in [
        (f"<think>Hm. {first}", Answer("", "tool_calls", "Hm. ", CALLS[:1])),
        (
            f"<think>Hm. {first}\n</think>\n\nOn it.",
            Answer("On it.", "tool_calls", "Hm. ", CALLS[:1]),
        ),
        (f"<think>{first} No.</think>Four.", Answer("Four.", "stop", f"{first} No.")),
        (f"<think>{first}</think>{second}", Answer("", "tool_calls", first, CALLS[1:])),
        (f"<think>{first} No. {second}", Answer("", "tool_calls", f"{first} No. ", CALLS[1:])),
    ]:
        assert answer(model, text, tools=TOOLS) == expected
    cut_off = answer(model, f"<think>{first}", "length", tools=TOOLS)
    assert cut_off == Answer("", "length", first)


def test_a_reasoning_marker_in_an_argument_is_text(model):
    calls = [Call("weather", {"city": "a<think>b</think>c"})]
    assert answer(model, model.tool_format.render(calls), tools=TOOLS).calls == calls


def test_a_call_inside_structured_output_is_text(model):
    text = json.dumps({"example": model.tool_format.render(CALLS[1:])}, ensure_ascii=False)
    fields = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    assert answer(model, text, **fields) == Answer(text)
    assert answer(model, model.tool_format.render(CALLS), **fields).calls == CALLS


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ("<think>hm\n</think>\n\nFour.\n\nNext", {"stop": ["\n\n"]}, "Four."),
        ("<think>hm</think>\n\n    return 1\n", {}, "    return 1\n"),
        ("<think>hm</think> Four.", {}, "Four."),
        ("\n\n\tx", {"tools": TOOLS}, "\tx"),
        ("a<|turn|>b", {}, "ab"),
        ("a<|turn|>b", {"stop": "<|turn|>"}, "a"),
        ("a<|turn|>b", {"stop": "<|turn|>", "skip_special_tokens": False}, "a"),
        ("a<|turn|>b", {"stop": "<|turn|>", "include_stop_str_in_output": True}, "a<|turn|>"),
        ("a<|turn|>b\n<|turn|>user c", {"stop": "\n<|turn|>user"}, "ab"),
        ("a<|turn|>b", {"stop": "turn"}, "ab"),
        ("<think>hm</think>b", {"stop": "</think>"}, ""),
        ("<think>h<|turn|>m</think>b", {"stop": "<|turn|>"}, ""),
        ("one. two", {"stop": ". ", "include_stop_str_in_output": True}, "one. "),
        ("a.b.c.d", {"stop": ".", "min_tokens": 3}, "a.b"),
        ("a<|e", {"stop": "<|end|>x"}, "a<|e"),
    ],
)
def test_where_the_text_starts_and_stops(plain, text, fields, expected):
    assert answer(plain, text, **fields)[:2] == (expected, "stop")


@pytest.mark.parametrize(
    ("begun", "text", "expected"),
    [
        ("A ripe", " pear.", Answer(" pear.")),
        ("def f():", "\n    pass", Answer("\n    pass")),
        ("<think>Let me", " see.</think>\n\nFour.", Answer("Four.", "stop", " see.")),
        ("<think>Hm.</think>It is", " <think>", Answer(" <think>")),
    ],
)
def test_a_continued_message_goes_on_where_it_was(plain, begun, text, expected):
    messages = [QUESTION, {"role": "assistant", "content": begun}]
    fields = {"messages": messages, "continue_final_message": True, "tools": TOOLS}
    assert answer(plain, text, **fields) == expected


def test_a_users_marker_does_not_begin_the_reasoning(tmp_path):
    model, _ = text_model(tmp_path, "{{ messages[0].content }}<|turn|>")
    messages = [{"role": "user", "content": "Explain <think>"}]
    assert answer(model, "A tag.", messages=messages) == Answer("A tag.")


def test_reasoning_can_be_left_out(plain):
    assert answer(plain, "<think>Hm.</think>Four.", include_reasoning=False) == Answer("Four.")


def test_a_token_that_is_part_of_a_character_has_its_own_bytes(plain):
    tokens = plain.tokenizer.encode("é \n<think>")
    expected = [b"\xc3", b"\xa9", b" ", b"\n", b"<think>"]
    assert list(map(plain.tokenizer.token_bytes, tokens)) == expected


def test_which_tokens_end_a_line_or_a_sentence(looper):
    tokenizer = Tokenizer(looper)
    texts = {tokenizer.decode([token]) for token in tokenizer.sentence_end_tokens()}
    assert texts == {"\n", ".", "!", "?", *(f"s{number}." for number in range(100))}


def test_mistrals_markers_set_reasoning_apart_too(tmp_path):
    model, _ = text_model(tmp_path, markers=["[THINK]", "[/THINK]"], reasoning_parser="mistral")
    assert answer(model, "[THINK]Hm.[/THINK]Four.") == Answer("Four.", "stop", "Hm.")
