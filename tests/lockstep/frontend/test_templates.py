"""A whole tool loop under each kind of chat template, and under DeepSeek's encodings."""

import json
import re

import openai
import pytest
from structlog.testing import capture_logs

from lockstep.frontend.protocol.request import Conversation, Message, Thinking, Tool, ToolCall
from lockstep.frontend.served_model import ENCODINGS
from lockstep.frontend.text.deepseek import ASSISTANT, BEGIN, END, USER
from lockstep.frontend.text.history import one_call_at_a_time
from lockstep.frontend.tools import TOOL_FORMATS
from lockstep.frontend.tools.base import Call
from tests.support.scripted import MARKERS, ScriptedServer, text_model
from tests.support.templates import TEMPLATES, template, with_variants_slow
from tests.support.transcripts import TRANSCRIPTS

SCHEMA = {"type": "object", "properties": {"version": {"type": "string"}, "n": {"type": "integer"}}}
TOOL = {"name": "install", "description": "Sets Python up.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": TOOL}]
CALLS = [Call("install", {"version": "3.10", "n": 2}), Call("install", {"version": "3.11"})]
QUESTION = {"role": "user", "content": "Go."}


@pytest.fixture(scope="module", params=with_variants_slow([*TEMPLATES, *ENCODINGS]))
def server(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("template")
    family = name if name in ENCODINGS else "qwen3_moe"
    with ScriptedServer(*text_model(folder, TEMPLATES.get(name), family)) as server:
        server.format = TOOL_FORMATS[name]
        yield server


def chat(server, messages, **more):
    reply = server.openai.chat.completions.create(model="m", messages=messages, **more)
    return reply.choices[0].message


def say(server, messages, text, effort, **more):
    """Have the model write `text`, after reasoning if the prompt or the effort calls for it."""
    chat(server, messages, reasoning_effort=effort, max_tokens=1, tools=TOOLS)
    end, lead = server.prompt.rstrip(), server.model.reasoning_lead_token
    thought = "Hm.</think>" if effort != "none" else "</think>"
    if end.endswith("<think>"):
        text = thought + text
    elif effort != "none":
        assert not end.endswith("</think>")
        text = ("\n<think>" if lead else "<think>") + thought + text
    server.say(text)
    return chat(server, messages, reasoning_effort=effort, tools=TOOLS, **more)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("effort", ["none", "high"])
def test_a_whole_tool_loop(server, effort, choice):
    assert server.model.tool_format is server.format
    messages = [
        {"role": "system", "content": "Be kind."},
        {"role": "developer", "content": "Obey."},
    ]
    messages.append(QUESTION)
    called = say(server, messages, server.format.render(CALLS), effort, tool_choice=choice)
    assert all(
        text in server.prompt for text in ("Be kind.", "Obey.", "Sets Python up.", "version")
    )
    assert (server.request.sampling.reasoning.max_tokens == 0) == (effort == "none")
    assert getattr(called, "reasoning", None) == (None if effort == "none" else "Hm.")
    functions = [call.function for call in called.tool_calls]
    assert [Call(each.name, json.loads(each.arguments)) for each in functions] == CALLS
    assert called.content is None

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"result {number}"}
        for number, call in enumerate(called.tool_calls)
    ]
    answer = say(server, [*messages, called, *reversed(results)], "\n\nBoth are in.", effort)
    assert (answer.content, answer.tool_calls) == ("Both are in.", None)
    after_question = "".join(server.prompt.partition("Go.")[2].split())
    one_by_one = server.format is TOOL_FORMATS["llama3_json"]
    for calls in [CALLS[:1], CALLS[1:]] if one_by_one else [CALLS]:
        assert "".join(server.format.render(calls).split()) in after_question
    assert after_question.index("result0") < after_question.index("result1")


def test_a_late_system_message_reaches_the_model(server):
    late = {"role": "system", "content": "Be brief."}
    chat(server, [QUESTION, {"role": "assistant", "content": "Yes."}, late, QUESTION])
    assert "Be brief." in server.prompt


@pytest.mark.parametrize("arguments", ['{"n": 1, "version": ', {"n": 1}, "", "[", "{oops", None])
def test_an_earlier_call_may_have_any_arguments(server, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "install", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "1", "content": "bad call"}
    chat(server, [QUESTION, {"role": "assistant", "tool_calls": [call]}, result])
    as_text = {"arguments": arguments} if arguments in ("[", "{oops") else {}
    kept = Call("install", {"n": 1} if "1" in str(arguments) else as_text)
    assert "".join(server.format.render([kept]).split()) in "".join(server.prompt.split())


def test_an_effort_goes_to_the_template_or_else_sets_a_budget(tmp_path):
    for name, expected in [("glm47", (True, None)), ("hermes", (False, 1024))]:
        with ScriptedServer(*text_model(tmp_path, TEMPLATES[name])) as server:
            chat(server, [QUESTION], reasoning_effort="low")
            budget = server.request.sampling.reasoning.max_tokens
            assert ("Effort: low" in server.prompt, budget) == expected


def test_a_template_that_refuses_some_efforts_gets_the_nearest_that_it_takes(tmp_path):
    nearest = {"none": "no_think", "minimal": "low", "medium": "high", "max": "high"}
    with ScriptedServer(*text_model(tmp_path, TEMPLATES["hy_v3"])) as server:
        for effort, expected in nearest.items():
            chat(server, [QUESTION], reasoning_effort=effort)
            assert server.prompt.startswith(f"Effort: {expected}.")
        chat(server, [QUESTION])
        assert server.prompt.startswith("Effort: no_think.")
        thinking = Conversation([Message("user", "Go.")], thinking=Thinking(True))
        assert server.model.chat.render(thinking).startswith("Effort: high.")


@pytest.mark.parametrize("name", ["hy_v3", "hy_v4"])
def test_hunyuans_tags_may_end_in_a_suffix_of_the_checkpoints_own(tmp_path, name):
    def suffixed(text):
        return re.sub(r"(</?(think|tool_\w+|arg_\w+))>", r"\1:6124c78e>", text)

    model = text_model(tmp_path, suffixed(TEMPLATES[name]), markers=list(map(suffixed, MARKERS)))
    fields = {"city": {"type": "string"}, "days": {"type": "integer"}}
    functions = [{"name": "weather", "parameters": {"properties": fields}}, {"name": "now"}]
    tools = [{"type": "function", "function": each} for each in functions]
    with ScriptedServer(*model) as server:
        for choice in ("auto", "required"):
            server.say(suffixed("Hm.</think>" + TRANSCRIPTS[name]))
            said = chat(server, [QUESTION], tools=tools, tool_choice=choice, reasoning_effort="low")
            assert (said.reasoning, said.content) == ("Hm.", None)
            arguments = [json.loads(call.function.arguments) for call in said.tool_calls]
            assert arguments == [{"city": "Oslo", "days": 2}, {}]


def test_the_line_break_before_thinking_is_no_part_of_structured_output(tmp_path):
    with ScriptedServer(*text_model(tmp_path, TEMPLATES["glm45"])) as server:
        for script, reasoning in [("\n<think>Hm.</think>{}", "Hm."), ("\n{}", None), ("{}", None)]:
            server.say(script)
            answer = chat(server, [QUESTION], response_format={"type": "json_object"})
            assert (answer.content, getattr(answer, "reasoning", None)) == ("{}", reasoning)


def test_documents_reach_the_template_or_are_refused(tmp_path):
    documents = {"documents": [{"text": "A fact."}]}
    shown = "{{ documents[0].text if documents }} {{ messages[0].content }}"
    with ScriptedServer(*text_model(tmp_path, shown)) as server:
        chat(server, [QUESTION], extra_body=documents)
        assert server.prompt == "A fact. Go."
    with (
        ScriptedServer(*text_model(tmp_path, TEMPLATES["hermes"])) as server,
        pytest.raises(openai.BadRequestError, match="does not show `documents`"),
    ):
        chat(server, [QUESTION], extra_body=documents)


def test_a_flag_overrides_the_templates_format_and_variables(tmp_path):
    settings = {"tool_call_parser": "hermes", "default_chat_template_kwargs": {"thinking": True}}
    with ScriptedServer(*text_model(tmp_path, TEMPLATES["deepseek_v31"], **settings)) as server:
        assert server.model.tool_format is TOOL_FORMATS["hermes"]
        chat(server, [QUESTION])
        assert server.prompt.endswith(":<think>")
        chat(server, [QUESTION], extra_body={"chat_template_kwargs": {"thinking": False}})
        assert server.prompt.endswith(":</think>")


def test_a_template_that_does_not_compile_is_refused_at_start_up(tmp_path):
    with pytest.raises(ValueError, match="--chat-template, line 2 of the chat template"):
        text_model(tmp_path, "{{ messages }}\n{% if %}")


def test_deepseek_v4_takes_its_instructions_from_the_checkpoint_without_running_it(tmp_path):
    encoder = tmp_path / "encoding/encoding_dsv4.py"
    encoder.parent.mkdir()
    encoder.write_text(
        'raise SystemExit\nTOOLS_TEMPLATE = "Use {tool_schemas} after {thinking_end_token}."\n'
        'REASONING_EFFORT_MAX = "Try hard. "'
    )
    earlier = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    with ScriptedServer(*text_model(tmp_path, model_type="deepseek_v4")) as server:
        chat(server, [QUESTION, earlier, QUESTION], reasoning_effort="high")
        turn = f"{USER}Go.{ASSISTANT}"
        assert server.prompt == f"{BEGIN}{turn}</think>Yes.{END}{turn}<think>"
        chat(server, [QUESTION, earlier, QUESTION], reasoning_effort="max", tools=TOOLS)
        head = f"{BEGIN}Try hard. \n\nUse {json.dumps(TOOL)} after </think>."
        assert server.prompt == f"{head}{turn}<think>Hm.</think>Yes.{END}{turn}<think>"


def prompt_of(model, *messages, tools=(), **fields):
    return model.chat.render(Conversation(list(messages), list(tools), **fields))


def turn(*ids):
    """Return a turn with a call for each id, and then the results in reverse order."""
    calls = [ToolCall(id_, f"f{number}", "{}") for number, id_ in enumerate(ids)]
    results = [Message("tool", f"r{number}", tool_call_id=id_) for number, id_ in enumerate(ids)]
    return Message("assistant", tool_calls=calls), *reversed(results)


GO = Message("user", "Go.")


def test_deepseek_v32_goes_on_with_its_turn_after_the_results(tmp_path):
    encoder = tmp_path / "encoding/encoding_dsv32.py"
    encoder.parent.mkdir()
    encoder.write_text('raise SystemExit\nTOOLS_SYSTEM_TEMPLATE: str = "Use {tool_schemas}."')
    model, _ = text_model(tmp_path, model_type="deepseek_v32")
    called, *results = turn("a", "b")
    called.reasoning = "Hm."
    calls = TOOL_FORMATS["deepseek_v32"].render([Call("f0", {}), Call("f1", {})])
    assert "function_calls>" in calls
    head = f'{BEGIN}\n\nUse {{"name": "f0"}}.{USER}Go.{ASSISTANT}'
    tail = (
        f"</think>\n\n{calls}{END}\n\n<function_results>\n<result>r0</result>\n"
        "<result>r1</result>\n</function_results>\n\n"
    )
    fields = {"tools": [Tool("f0")], "thinking": Thinking(True)}
    assert prompt_of(model, GO, called, *results, **fields) == f"{head}<think>Hm.{tail}<think>"
    later = prompt_of(model, GO, called, *results, Message("assistant", "Yes."), GO, **fields)
    assert later == f"{head}{tail}</think>Yes.{END}{USER}Go.{ASSISTANT}<think>"


def test_kimi_sees_its_own_ids_counted_through_the_conversation(tmp_path):
    model, _ = text_model(tmp_path, TEMPLATES["kimi_k2"])
    prompt = prompt_of(model, GO, *turn("a", "b"), *turn("a"))
    ids = ["functions.f0:0", "functions.f1:1", "functions.f0:2"]
    assert re.findall(r"<\|tool_call_begin\|>(.*?)<", prompt) == ids
    assert re.findall(r"(r\d) for (.*?)<", prompt) == [*zip(["r0", "r1", "r0"], ids, strict=True)]


def test_a_template_may_keep_a_queue_in_a_namespace(tmp_path):
    source = (
        "{% set seen = namespace(texts=[]) %}{% for m in messages %}{% set text = m.content %}"
        "{%- set _ = seen.texts.append(text) -%}{% endfor %}"
        "{%- set first = seen.texts.pop(0) -%}{{ first }} {{ seen.texts }}"
    )
    model, _ = text_model(tmp_path, source)
    assert prompt_of(model, GO, Message("assistant", "Yes.")) == "Go. ['Yes.']"


@pytest.mark.parametrize(
    ("answered", "expected"),
    [("abc", "f0 r0 f1 r1 f2 r2"), ("ac", "f0 r0 f1 f2 r2"), ("b", "f0 f1 r1 f2")],
)
def test_calls_are_shown_one_at_a_time_to_a_template_that_needs_that(answered, expected):
    called, *results = turn("a", "b", "c")
    results = [result for result in reversed(results) if result.tool_call_id in answered]
    *split, last = one_call_at_a_time([called, *results, GO])
    shown = [message.content or "+".join(c.name for c in message.tool_calls) for message in split]
    assert (" ".join(shown), last) == (expected, GO)


def test_a_template_with_only_two_roles_still_completes_a_tool_loop(tmp_path):
    source = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
    )
    model, _ = text_model(tmp_path, source, "mixtral")
    prompt = prompt_of(model, Message("system", "Obey."), GO, *turn("a"), GO, tools=[Tool("f0")])
    call = TOOL_FORMATS["mistral"].render([Call("f0", {})])
    assert prompt.startswith("[Obey.\n\n## Tools")
    assert prompt.endswith(f"\n\nGo.][{call}][<tool_response>\nr0\n</tool_response>\nGo.]")


def test_a_system_message_outlasts_a_template_that_shows_it_only_in_the_last_message(tmp_path):
    source = (
        "{% for m in messages if m.role != 'system' %}[{{ messages[0].content ~ '\\n\\n' if "
        "loop.last and m.role == 'user' and messages[0].role == 'system' }}{{ m.content }}]"
        "{% endfor %}"
    )
    model, _ = text_model(tmp_path, source)
    history = Message("system", "Obey."), GO, Message("assistant", "Yes."), GO
    assert prompt_of(model, *history) == "[Go.][Yes.][Obey.\n\nGo.]"
    assert prompt_of(model, *history, *turn("a")).startswith("[Go.][Yes.][Obey.\n\nGo.]")


def test_a_template_that_asks_for_typescript_gets_it_or_else_nothing(tmp_path):
    source = (
        "{{ tools_ts_str or (tools | tojson) }}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    model, _ = text_model(tmp_path, source)
    place = {"type": "object", "description": "A place.", "additionalProperties": False}
    properties = {
        "unit": {"enum": ["C", 1], "default": "C"},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 1}, "maxItems": 3},
        "where": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": ["string", "null"]}]},
    }
    schema = {"properties": properties, "required": ["where"], "$defs": {"Place": place}}
    assert prompt_of(model, GO, tools=[Tool("f", "Does it.", schema), Tool("g")]) == (
        "# Tools\n\n## functions\nnamespace functions {\n"
        "// A place.\ninterface Place {\n  [k: string]: never\n}\n"
        "// Does it.\ntype f = (_: {\n  where: Place | string | null,\n"
        "  // maxItems: 3\n  days?: Array<\n    // minimum: 1\n    number\n  >,\n"
        '  // Default: "C"\n  unit?: "C" | 1\n}) => any;\n'
        "type g = (_: {}) => any;\n}\nGo."
    )
    unspeakable = {"properties": {"x": {"allOf": [{"type": "string"}]}}}
    assert prompt_of(model, GO, tools=[Tool("f", None, unspeakable)]).startswith(
        '[{"type": "function"'
    )


@pytest.mark.parametrize("stream", [False, True])
def test_tags_that_are_plain_text_are_parsed_all_the_same(tmp_path, stream):
    source = TEMPLATES["nemotron_json"].replace(
        "assistant:{% endif %}", "assistant:<think>{% endif %}"
    )
    calling = '<TOOLCALL>[{"name": "install", "arguments": {"n": 2}}]</TOOLCALL>'
    with ScriptedServer(*text_model(tmp_path, source, "nemotron_h", markers=[])) as server:
        server.say(f"Hm <.\n</think>\n\nOne moment.{calling}")
        asked = {"model": "m", "messages": [QUESTION], "tools": TOOLS}
        if stream:
            with server.openai.chat.completions.stream(**asked) as events:
                said = events.get_final_completion().choices[0].message
        else:
            said = server.openai.chat.completions.create(**asked).choices[0].message
        assert (said.reasoning.strip(), said.content) == ("Hm <.", "One moment.")
        assert [call.function.arguments for call in said.tool_calls] == ['{"n": 2}']
        server.say("Four.")
        assert chat(server, [QUESTION], reasoning_effort="none").content == "Four."
        with pytest.raises(openai.BadRequestError, match="takes no thinking budget"):
            chat(server, [QUESTION], extra_body={"thinking_token_budget": 5})


def test_a_template_whose_calls_are_in_an_unknown_format_says_so_at_start_up(tmp_path):
    unknown = template("CALL {{ c.function.name }} WITH {{ c.function.arguments | tojson }}", "")
    for source, parser, warns in [
        (unknown, None, 1),
        (unknown, "hermes", 0),
        (TEMPLATES["glm45"], None, 0),
    ]:
        with capture_logs() as logs:
            text_model(tmp_path, source, tool_call_parser=parser)
        assert sum("unknown format" in line["event"] for line in logs) == warns
