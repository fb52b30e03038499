"""gpt-oss's channels, calls and history, under a template with the traits of its own."""

import json

import pytest

from lockstep.frontend.tools.base import Call
from tests.lockstep.frontend.test_output import QUESTION, TOOLS, Answer, answer
from tests.support.scripted import ScriptedServer, text_model
from tests.support.templates import HARMONY, TEMPLATES
from tests.support.tool_loop import FUNCTION, SCHEMA

NEXT = "<|end|><|start|>assistant"
ANALYSIS, COMMENTARY, FINAL = (
    f"<|channel|>{channel}<|message|>" for channel in ("analysis", "commentary", "final")
)
TO_WEATHER = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
OSLO = '{"city": "Oslo"}'
CALLING = f"{ANALYSIS}Hm.{NEXT}{COMMENTARY}One moment.{NEXT}{TO_WEATHER}{OSLO}<|call|>"
ANSWERING = f"{ANALYSIS}Cold.{NEXT}{FINAL}Snow."
WEATHER = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ScriptedServer(*text_model(tmp_path_factory.mktemp("gpt"), HARMONY, "gpt_oss")) as server:
        yield server


def chat(server, script, messages=(QUESTION,), **fields):
    server.say(script)
    return server.openai.chat.completions.create(model="m", messages=messages, extra_body=fields)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ANALYSIS}世界 STOP{NEXT}{FINAL}🙂 a STOP b", Answer("🙂 a ", "stop", "世界 STOP")),
        (f"{FINAL}  Four.", Answer("  Four.")),
        (f"{ANALYSIS}A.{NEXT}{ANALYSIS}B.{NEXT}{FINAL}C.", Answer("C.", "stop", "A.\nB.")),
        (f"{COMMENTARY}A ST{NEXT}{FINAL}OP.", Answer("A ST\nOP.")),
        (f"{ANALYSIS}A.{FINAL}B.", Answer("B.", "stop", "A.")),
        (f"{ANALYSIS}A.<|start|>assistant{FINAL}B.<|end|>", Answer("B.", "stop", "A.")),
        ("<|channel|>final <|constrain|>json<|message|>{}", Answer("{}")),
        ("I cannot.", Answer("I cannot.")),
        ("to", Answer("to")),
        (f"{ANALYSIS}A.{NEXT}<|channel|>fin", Answer("", "stop", "A.")),
        (" to=python<|channel|>analysis code<|message|>1+1", Answer("", "stop", "to=python 1+1")),
        (TO_WEATHER.replace("weather", "other") + "{}", Answer("to=functions.other {}")),
        # <|message|> is left out.
        (f"{ANALYSIS}A.{NEXT}<|channel|>final Four.", Answer("Four.", "stop", "A.")),
        (f"{ANALYSIS}A.{NEXT}<|channel|>finalFour, I say.", Answer("Four, I say.", "stop", "A.")),
        (f"{ANALYSIS}A.{NEXT}<|channel|>final\nA\nlist", Answer("A\nlist", "stop", "A.")),
        ('<|channel|>final <|constrain|>json{"a": 1}', Answer('{"a": 1}')),
        (f"<|channel|>analysis Hm.{NEXT}{FINAL}B.", Answer("B.", "stop", " Hm.")),
        # A header is begun twice.
        (
            f"<|channel|>final<|start|>assistant{ANALYSIS}A.{NEXT}{FINAL}B.",
            Answer("B.", "stop", "A."),
        ),
        (f"<|channel|>analysis{FINAL}B.", Answer("B.")),
        (f"<|channel|>commentary to=functions.weather<|start|>assistant{FINAL}B.", Answer("B.")),
    ],
)
def test_channels_become_reasoning_and_text_at_any_split(server, text, expected):
    assert answer(server.model, text, tools=TOOLS, stop="STOP") == expected


@pytest.mark.parametrize(
    "header",
    [
        TO_WEATHER,
        " to=functions.weather<|channel|>commentary json<|message|>",
        "<|channel|>commentary to=functions.weather<|constrain|>json<|message|>",
        "<|channel|>analysis to=functions.weather code<|message|>",
        "<|channel|>commentary to=functions.weather<|channel|>commentary<|message|>",
        "<|channel|>commentary to=weather<|message|>",
        f"<|channel|>final<|start|>assistant{TO_WEATHER}",
        f" to=functions.now<|start|>assistant{TO_WEATHER}",
        "<|channel|>commentary to=functions.weather <|constrain|>json",
    ],
)
def test_a_call_may_name_its_tool_in_either_part_of_the_header(server, header):
    calls = [Call("weather", {"city": "Oslo"})]
    for before, reasoning in [("", ""), (f"{ANALYSIS}Hm.{NEXT}", "Hm.")]:
        said = answer(server.model, before + header + OSLO, tools=TOOLS, stop="assistant")
        assert said == Answer("", "tool_calls", reasoning, calls)


def test_a_call_without_arguments_is_complete_and_one_that_is_cut_off_is_not(server):
    assert answer(server.model, TO_WEATHER, tools=TOOLS).calls == [Call("weather", {})]
    cut = answer(server.model, TO_WEATHER + OSLO[:-3], "length", tools=TOOLS)
    assert cut == Answer("", "length", "", [Call("weather", OSLO[:-3])])


REPLAYED = (
    "<|start|>user<|message|>?<|end|>"
    "<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>"
    "<|start|>assistant<|channel|>commentary<|message|>One moment.<|end|>"
    '<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}'
    "<|call|><|start|>functions.weather to=assistant<|channel|>commentary<|message|>-17<|end|>"
    "<|start|>assistant"
)


def test_a_tool_loop_in_a_chat(server):
    reply = chat(server, CALLING, tools=WEATHER)
    assert set(map(server.model.tokenizer.token_string, server.request.stop_tokens)) == {
        "<|call|>",
        "<|return|>",
    }
    assert (server.request.sampling.grammar, server.request.sampling.reasoning) == (None, None)
    called, (call,) = reply.choices[0].message, reply.choices[0].message.tool_calls
    assert (called.reasoning, called.content) == ("Hm.", "One moment.")
    assert (call.function.arguments, reply.choices[0].finish_reason) == (OSLO, "tool_calls")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len("Hm.")
    result = {"role": "tool", "tool_call_id": call.id, "content": "-17"}
    reply = chat(server, ANSWERING, [QUESTION, called, result], tools=WEATHER)
    assert reply.choices[0].message.content == "Snow."
    assert server.prompt.endswith(REPLAYED)


def test_a_tool_loop_in_responses(server):
    server.say(CALLING, ANSWERING)
    asked = {"model": "m", "tools": [{"type": "function"} | FUNCTION]}
    first = server.openai.responses.create(input="?", **asked)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    output = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "-17"}
    last = server.openai.responses.create(input=[output], previous_response_id=first.id, **asked)
    assert last.output_text == "Snow."
    assert server.prompt.endswith(REPLAYED)


def test_a_tool_loop_in_messages(server):
    server.say(CALLING, ANSWERING)
    tool = {"name": "weather", "input_schema": SCHEMA}
    asked = {"model": "m", "tools": [tool], "max_tokens": 200}
    with server.anthropic.messages.stream(messages=[QUESTION], **asked) as stream:
        first = stream.get_final_message()
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use"]
    assert (first.content[2].input, first.stop_reason) == (json.loads(OSLO), "tool_use")
    result = {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "-17"}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    last = server.anthropic.messages.create(messages=[QUESTION, *turns], **asked)
    assert last.content[-1].text == "Snow."
    assert server.prompt.endswith(REPLAYED)


# What may follow the analysis, which the prompt opens wherever there is a grammar.
ENDINGS = {
    "text": f"{FINAL}Snow.",
    "json": f"{FINAL}{{}}",
    "call": f"{TO_WEATHER}{OSLO}<|call|>",
    "call as in history": f" to=functions.weather<|channel|>commentary json<|message|>{OSLO}",
    "preamble": f"{COMMENTARY}One moment.{NEXT}{TO_WEATHER}{OSLO}<|call|>",
    "wrong call": f"{TO_WEATHER}{{}}<|call|>",
    "more analysis": f"{ANALYSIS}More.{NEXT}{FINAL}{{}}",
}
CALLS = {"call", "call as in history"}
JSON = {"response_format": {"type": "json_object"}}
NAMED = {"type": "function", "function": {"name": "weather"}}
STRICT = [{"type": "function", "function": FUNCTION | {"strict": True}}]


@pytest.mark.parametrize(
    ("fields", "allowed"),
    [
        (JSON, {"json"}),
        (JSON | {"tools": WEATHER}, {"json", *CALLS}),
        ({"structured_outputs": {"grammar": 'root ::= "Snow."'}}, {"text"}),
        ({"tools": WEATHER, "tool_choice": "required"}, CALLS),
        ({"tools": TOOLS[1:] + WEATHER, "tool_choice": NAMED}, CALLS),
        ({"tools": WEATHER, "tool_choice": "none"}, {"text", "json"}),
        ({"tools": STRICT}, {"text", "json", "preamble", *CALLS}),
        ({"thinking_token_budget": 9}, {"text", "json"}),
        ({"thinking_token_budget": 9, "tools": WEATHER}, ENDINGS.keys() - {"more analysis"}),
    ],
)
def test_what_a_request_allows_after_the_analysis(server, fields, allowed):
    results = server.allows(fields, *(f"Hm.{NEXT}{ending}" for ending in ENDINGS.values()))
    assert {name for name, result in zip(ENDINGS, results, strict=True) if result} == allowed
    assert server.prompt.endswith(f"?{NEXT}{ANALYSIS}")


def test_a_format_and_a_budget_apply_to_their_own_channels(server):
    reply = chat(server, f"Hm {{{NEXT}{FINAL}{{}}", thinking_token_budget=9, **JSON)
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == ("Hm {", "{}")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len("Hm {")
    reasoning = server.request.sampling.reasoning
    forced = server.model.tokenizer.token_string(reasoning.end_token)
    assert (reasoning.max_tokens, forced) == (9, "<|end|>")


@pytest.mark.parametrize(
    ("effort", "shown"), [(None, "medium"), ("minimal", "low"), ("high", "high"), ("max", "high")]
)
def test_the_template_gets_the_nearest_effort_that_the_model_knows(server, effort, shown):
    chat(server, ANSWERING, reasoning_effort=effort)
    assert server.prompt.startswith(f"<|start|>system<|message|>Reasoning: {shown}<|end|>")


def test_without_thinking_there_is_no_analysis(server):
    assert chat(server, "Snow.", reasoning_effort="none").choices[0].message.content == "Snow."
    assert "Reasoning: low" in server.prompt and server.prompt.endswith(f"?{NEXT}{FINAL}")
    reply = chat(server, NEXT + ENDINGS["call"], reasoning_effort="none", tools=WEATHER)
    assert reply.choices[0].finish_reason == "tool_calls"
    assert server.request.sampling.reasoning.max_tokens == 0


def test_a_continued_message_stays_in_the_final_channel(server):
    begun = [QUESTION, {"role": "assistant", "content": "A ripe"}]
    reply = chat(server, " to a pear.", begun, continue_final_message=True)
    assert reply.choices[0].message.content == " to a pear."
    assert server.prompt.endswith(f"{FINAL}A ripe")
    fields = {"continue_final_message": True, "tools": WEATHER, "tool_choice": "required"}
    assert chat(server, NEXT + ENDINGS["call"], begun, **fields).choices[0].message.tool_calls


def test_tools_and_results_are_written_as_the_harmony_library_writes_them(server):
    stop = {"type": "object", "properties": {"at": {"type": "string"}}, "required": ["at"]}
    properties = {
        "stops": {"type": "array", "items": stop, "description": "In order."},
        "n": {"type": "integer", "default": 1},
        "by": {"type": "string", "enum": ["bus", "boat"]},
    }
    schema = {"type": "object", "properties": properties, "required": ["stops"]}
    function = {"name": "f", "description": "Plans a trip.", "parameters": schema}
    calls = [{"id": n, "function": {"name": n, "arguments": "{}"}} for n in ("f", "now")]
    results = [{"role": "tool", "tool_call_id": n, "content": f'"{n}"\né'} for n in ("now", "f")]
    rule = {"role": "developer", "content": "Obey."}
    history = [rule, QUESTION, {"role": "assistant", "tool_calls": calls}, *results]
    chat(server, ANSWERING, history, tools=[{"type": "function", "function": function}, TOOLS[1]])
    assert server.prompt.partition("<|end|>")[2] == (
        "<|start|>developer<|message|># Instructions\n\nObey.\n\n# Tools\n\n## functions\n\n"
        "namespace functions {\n\n// Plans a trip.\ntype f = (_: {\n// In order.\n"
        "stops: {\n    at: string,\n    }[],\nn?: number, // default: 1\n"
        'by?: "bus" | "boat",\n}) => any;\n\ntype now = () => any;\n\n'
        "} // namespace functions<|end|><|start|>user<|message|>?<|end|>"
        "<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{}<|call|>"
        '<|start|>functions.f to=assistant<|channel|>commentary<|message|>"f"\né<|end|>'
        "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}<|call|>"
        '<|start|>functions.now to=assistant<|channel|>commentary<|message|>"now"\né<|end|>'
        "<|start|>assistant"
    )


def test_vllms_parser_names_are_taken_and_others_are_refused(tmp_path):
    names = {"tool_call_parser": "openai", "reasoning_parser": "openai_gptoss"}
    assert text_model(tmp_path, HARMONY, "gpt_oss", **names)[0].uses_harmony
    with pytest.raises(ValueError, match="--tool-call-parser can only be openai"):
        text_model(tmp_path, HARMONY, "gpt_oss", tool_call_parser="hermes")
    with pytest.raises(ValueError, match=r"needs the token <\|start\|>"):
        text_model(tmp_path, TEMPLATES["hermes"], markers=[], **names)
