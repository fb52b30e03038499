"""Generated schemas and values go through each tool format and back, at every split."""

import json
import random

import jsonschema
import numpy as np
import pytest

from lockstep.frontend.protocol.events import CallArguments, Text, append_event
from lockstep.frontend.protocol.request import Conversation, Tool, ToolChoice
from lockstep.frontend.tools import TOOL_FORMATS
from lockstep.frontend.tools.base import Call
from lockstep.frontend.tools.dsml import MARK
from lockstep.frontend.tools.parser import ToolCallParser
from lockstep.frontend.tools.plan import plan_output
from lockstep.frontend.tools.reader import Pattern, Reader
from lockstep.frontend.tools.rules import Rules
from tests.lockstep.frontend.test_output import calls_in
from tests.support.checkpoints import VOCAB
from tests.support.schemas import Generator
from tests.support.scripted import END_TOKEN, MARKERS, matcher, text_model
from tests.support.templates import VARIANTS, with_variants_slow

FORMATS = with_variants_slow(TOOL_FORMATS)
TAGGED = ["hy_v3", "glm45", "glm47", "qwen3_coder", "deepseek_v4", "minimax_m2"]
VOCABULARIES = ["marker tokens", "plain text"]
# The models of these formats have their markers as tokens, with few exceptions.
SELDOM_PLAIN = ["kimi_k2", "llama3_json", "minimax_m2", "mistral", "openai"]
in_each_vocabulary = pytest.mark.parametrize(
    ("model", "name"),
    [
        pytest.param(kind, name, marks=[pytest.mark.slow] * is_variant)
        for kind in VOCABULARIES
        for name in TOOL_FORMATS
        for is_variant in [name in VARIANTS or (kind == "plain text" and name in SELDOM_PLAIN)]
    ],
    indirect=["model"],
    scope="module",
)


@pytest.fixture(scope="module", params=VOCABULARIES)
def model(request, tmp_path_factory):
    markers = MARKERS if request.param == "marker tokens" else []
    return text_model(tmp_path_factory.mktemp("formats"), markers=markers)[0]


def plan(name, schema, mode="auto", strict=None, model=None, parallel=True):
    tools = [Tool("f", None, schema, strict), Tool("now")]
    rules = Rules(model.tokenizer.added_token if model else lambda text: None, one_line=False)
    conversation = Conversation([], tools, ToolChoice(mode, None, parallel))
    return plan_output(conversation, None, TOOL_FORMATS[name], rules)


def parse(name, planned, pieces):
    parser, events = ToolCallParser(TOOL_FORMATS[name], planned.call_rules), []
    for event in [*(e for piece in pieces for e in parser.push(piece)), *parser.finish(False)]:
        append_event(events, event)
    return events


def read(name, schema, text):
    """Return the calls and the text in what a model wrote freely."""
    planned = plan(name, schema)
    events = parse(name, planned, text)
    assert events == parse(name, planned, [text])
    return calls_in(events), "".join(event.text for event in events if isinstance(event, Text))


def same(first, second):
    """Python holds 1 and True to be equal, and JSON does not."""
    return json.dumps(first) == json.dumps(second)


@pytest.mark.parametrize("name", FORMATS)
def test_values_come_back_as_they_were_at_every_split(name):
    for seed in range(150):
        schema, value = Generator(random.Random(seed)).tool()
        calls, planned = [Call("f", value), Call("now", {})], plan(name, schema)
        text = f"Well. {TOOL_FORMATS[name].render(calls)}"
        events = parse(name, planned, text)
        assert same(calls_in(events), calls), (seed, text)
        assert [event for event in events if isinstance(event, Text)] == [Text("Well. ")]
        for at in range(len(text)) if seed < 3 else [0]:
            assert parse(name, planned, [text[:at], text[at:]]) == events


def random_walk(model, grammar, rng):
    """Return text that the grammar allows, or None if it does not end soon enough."""
    tokens, favourites = [], model.tokenizer.encode('"}]</\n,')
    closers = [*model.tokenizer.added_tokens][2:]
    tags = ["\n</parameter>", "</arg_value>", f"</{MARK}", "</parameter>"]
    while len(tokens) < 600:
        bits = np.frombuffer(grammar.compute_bitmask(), np.uint8)
        assert not grammar.is_error(), grammar.get_error()
        allowed = set(np.unpackbits(bits, count=VOCAB, bitorder="little").nonzero()[0].tolist())
        if END_TOKEN in allowed:
            return model.tokenizer.decode(tokens)
        liked = [token for token in favourites + closers if token in allowed]
        chosen = [rng.choice(liked if liked and rng.random() < 0.3 else sorted(allowed))]
        tag = model.tokenizer.encode(rng.choice(tags))
        if rng.random() < 0.3 and grammar.validate_tokens(tag) == len(tag):
            chosen = tag
        assert grammar.consume_tokens(chosen)
        tokens += chosen
    return None


@in_each_vocabulary
def test_whatever_a_grammar_allows_is_a_call_that_fits(model, name):
    num_calls = 0
    for seed in range(25):
        rng = random.Random(seed)
        schema, _ = Generator(rng).tool()
        planned = plan(name, schema, "required", True, model, parallel=False)
        for _ in range(2):
            if text := random_walk(model, matcher(model, planned.grammar), rng):
                events = parse(name, planned, text)
                ((tool, arguments),) = calls_in(events)
                assert len(events) == 3, text
                jsonschema.validate(arguments, schema if tool == "f" else {"maxProperties": 0})
                num_calls += tool == "f"
    assert num_calls > 10


@pytest.mark.parametrize("mode", ["required", "auto"])
@in_each_vocabulary
def test_a_grammar_allows_what_the_format_writes(model, name, mode):
    for seed in range(25):
        schema, value = Generator(random.Random(seed)).tool()
        calls = [Call("f", value), Call("now", {})]
        text = TOOL_FORMATS[name].render(calls[:1] if name == "openai" else calls)
        if "> x" in text:  # Under a grammar, a string cannot hold the tags of its call.
            continue
        text = f"Let me <see>.\n{text}\nDone." if mode == "auto" else text
        planned = plan(name, schema, mode, True, model)
        grammar, tokens = matcher(model, planned.grammar), model.tokenizer.encode(text)
        accepted = grammar.validate_tokens([*tokens, END_TOKEN])
        assert accepted == len(tokens) + 1, (seed, model.tokenizer.decode(tokens[: accepted + 1]))
        assert same(calls_in(parse(name, planned, text))[0].arguments, value)


@pytest.mark.parametrize("name", FORMATS)
def test_a_strict_tool_cannot_be_called_wrongly_even_by_choice(model, name):
    schema = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
    source = plan(name, schema, "auto", True, model).grammar

    def allows(text):
        tokens = [*model.tokenizer.encode(text), END_TOKEN]
        return matcher(model, source).validate_tokens(tokens) == len(tokens)

    render = TOOL_FORMATS[name].render
    assert [allows(text) for text in ("", "No call.", render([Call("f", {"n": 1})]))] == [True] * 3
    for call in (Call("f", {"n": "x"}), Call("f", {}), Call("other", {})):
        assert not allows("Hm. " + render([call]))
    assert not any(allows(start) for start in TOOL_FORMATS[name].loose_starts)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("value", ["word " * 50, ["word"] * 50, {"k": "word " * 50}])
def test_arguments_are_passed_on_as_they_are_written(name, value):
    kind = {str: ["string", "null"], list: "array", dict: "object"}[type(value)]
    text = TOOL_FORMATS[name].render([Call("f", {"v": value})])
    rules = plan(name, {"properties": {"v": {"type": kind}}}).call_rules
    events = ToolCallParser(TOOL_FORMATS[name], rules).push(text[: text.rindex("word")])
    assert isinstance(events[-1], CallArguments)
    assert events[-1].text.count("word") == 49


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, 3.5, "3.5"),
        ({"type": "string", "nullable": True}, True, "true"),
        ({"type": "string", "pattern": "^[0-9]"}, "3.10", "3.10"),
        ({"type": ["string", "integer"]}, "3.10", "3.10"),
        ({"type": ["string", "integer"]}, 3, 3),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"$ref": "#/properties/other"}, "3.10", "3.10"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['it\\'s', None, {'a': False},]", ["it's", None, {"a": False}]),
        ({"type": "array"}, "a, b", "a, b"),
        ({"$ref": "#"}, {"other": "1"}, {"other": "1"}),
        ({"$ref": "#/properties/v"}, [1], [1]),
        ({"$ref": "elsewhere.json"}, [1], [1]),
    ],
)
def test_the_schema_decides_a_values_type(name, schema, written, expected):
    tool = {"type": "object", "properties": {"v": schema, "other": {"type": "string"}}}
    calls, _ = read(name, tool, TOOL_FORMATS[name].render([Call("f", {"v": written})]))
    assert same(calls, [Call("f", {"v": expected})])


@pytest.mark.parametrize("name", TAGGED)
def test_a_tool_with_several_forms_or_any_keys_can_be_forced(model, name):
    forms = [{"properties": {key: {"type": "string"}}, "required": [key]} for key in "ab"]
    for schema, value in [
        ({"anyOf": forms}, {"b": "1"}),
        ({"type": "object", "additionalProperties": {"type": "string"}}, {"x": "1", "y": "2"}),
    ]:
        planned = plan(name, schema, "required", model=model)
        text = TOOL_FORMATS[name].render([Call("f", value)])
        assert matcher(model, planned.grammar).consume_tokens(model.tokenizer.encode(text))
        assert calls_in(parse(name, planned, text)) == [Call("f", value)]


QWEN = "<function=f>\n<parameter=v>\na\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", f"{QWEN}</parameter>\n</function>"),
        ("qwen3_coder", f"{QWEN}</parameter>\n</function>\n</tool_call>"),
        ("qwen3_coder", f"<tool_call>\n{QWEN}</function>\n</tool_call>"),
        ("qwen3_coder", f"<tool_call>\n{QWEN}</tool_call>"),
        ("qwen3_coder", f"<tool_call>\n{QWEN}</parameter>\n"),
        ("qwen3_coder", "<tool_call><function=f><parameter=v>a</parameter></function></tool_call>"),
        ("glm45", "<tool_call>f<arg_key>v</arg_key><arg_value>a</arg_value>"),
        ("hermes", '<tool_call>{"arguments": {"v": "a"}, "name": "f"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "parameters": {"v": "\\u0061"}, "id": 1}'),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"v\\": \\"a\\"}"}</tool_call>'),
        ("hermes", "<tool_call>\n{'name': 'f', 'arguments': {'v': 'a'}\n</tool_call>"),
        ("granite", '<tool_call>[\n  {\n    "name": "f",\n    "arguments": {"v": "a"}\n  }\n]'),
        (
            "deepseek_v4",
            TOOL_FORMATS["deepseek_v4"].render([Call("f", {"v": "a"})]).split("\n", 1)[1],
        ),
        ("deepseek_v32", TOOL_FORMATS["deepseek_v4"].render([Call("f", {"v": "a"})])),
        ("kimi_k2", '<|tool_call_begin|> f:12 <|tool_call_argument_begin|> {"v": "a"}'),
        ("minimax_m2", "<invoke name='f'><parameter name=v>a</parameter></minimax:tool_call>"),
        ("llama3_json", '<|python_tag|>{"name":"f","arguments":{"v":"a"}};'),
        ("llama3_json", '{"type": "function", "name": "f", "parameters": {"v": "a"}}'),
        ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {"v": "a"}}]'),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]aB3dE6gH9[ARGS]{"v": "a"}'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"v": "a"}'),
        ("mistral", '[TOOL_CALLS]f{"v": "a"}'),
        ("deepseek_v31", TOOL_FORMATS["deepseek_v3"].render([Call("f", {"v": "a"})])),
    ],
)
def test_calls_as_models_really_write_them(name, text):
    assert read(name, {"properties": {"v": {"type": "string"}}}, text) == ([("f", {"v": "a"})], "")


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('"a\nb"', "a\nb"),
        (r'"\d+ \ud83d\ude42 \ud800"', "\\d+ 🙂 \ufffd"),
        ("NaN", None),
        ("[" * 100 + "]" * 100, None),
    ],
)
def test_arguments_are_valid_json_as_far_as_they_go(written, expected):
    calls, _ = read("hermes", {}, f'<tool_call>{{"name": "f", "arguments": {{"v": {written}}}}}')
    ((_, arguments),) = calls
    assert arguments == {"v": expected} if expected else arguments.rstrip("[") == '{"v": '


def test_llamas_json_is_a_call_only_if_it_looks_like_one_and_a_grammar_has_checked_it(model):
    for text in ('{"name": "f"}', '{"name": "Ann", "parameters": {}}', '{"name": "f", "age": 3}'):
        assert read("llama3_json", {}, text) == ([], text)
    schema = {"properties": {"n": {"type": "integer"}}}
    unchecked = '{"name":"f","parameters":{"n":"x"}}'
    tagged = '<|python_tag|>{"name": "f", "parameters": {"n": 1}}'
    for mode in ("required", "auto"):
        planned = plan("llama3_json", schema, mode, True, model)
        assert matcher(model, planned.grammar).consume_tokens(model.tokenizer.encode(tagged))
    assert parse("llama3_json", planned, unchecked) == [Text(unchecked)]


def test_a_match_waits_while_an_earlier_one_is_still_possible():
    def scan(pieces):
        reader, before = Reader(), []
        parser = reader.scan(Pattern("abcd|b"), before.append)
        for piece in pieces:
            reader.feed(piece)
            if next(parser, "done"):
                return "".join(before)
        return None

    assert [scan(text) for text in ("xabcd.", ["xabcd."], "xabc..")] == ["x", "x", "xa"]
