"""A whole tool loop under each kind of chat template, and under DeepSeek-V4's encoding."""

import json

import pytest

from lockstep.frontend.text.deepseek import ASSISTANT, BEGIN, END, USER
from lockstep.frontend.tools import TOOL_FORMATS
from lockstep.frontend.tools.base import Call
from tests.support.scripted import ScriptedServer, text_model
from tests.support.templates import TEMPLATES

SCHEMA = {"type": "object", "properties": {"version": {"type": "string"}, "n": {"type": "integer"}}}
TOOL = {"name": "install", "description": "Sets Python up.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": TOOL}]
CALLS = [Call("install", {"version": "3.10", "n": 2}), Call("install", {"version": "3.11"})]
QUESTION = {"role": "user", "content": "Go."}


@pytest.fixture(scope="module", params=[*TEMPLATES, "deepseek_v4"])
def server(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("template")
    family = name if name == "deepseek_v4" else "qwen3_moe"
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
    assert "".join(server.format.render(CALLS).split()) in after_question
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
    kept = Call("install", {"n": 1} if "1" in str(arguments) else {})
    assert "".join(server.format.render([kept]).split()) in "".join(server.prompt.split())


def test_an_effort_goes_to_the_template_or_else_sets_a_budget(tmp_path):
    for name, expected in [("glm47", (True, None)), ("hermes", (False, 1024))]:
        with ScriptedServer(*text_model(tmp_path, TEMPLATES[name])) as server:
            chat(server, [QUESTION], reasoning_effort="low")
            budget = server.request.sampling.reasoning.max_tokens
            assert ("Effort: low" in server.prompt, budget) == expected


def test_the_line_break_before_thinking_is_no_part_of_structured_output(tmp_path):
    with ScriptedServer(*text_model(tmp_path, TEMPLATES["glm45"])) as server:
        for script, reasoning in [("\n<think>Hm.</think>{}", "Hm."), ("\n{}", None), ("{}", None)]:
            server.say(script)
            answer = chat(server, [QUESTION], response_format={"type": "json_object"})
            assert (answer.content, getattr(answer, "reasoning", None)) == ("{}", reasoning)


def test_documents_reach_the_template(tmp_path):
    with ScriptedServer(*text_model(tmp_path, "{{ documents[0].text }}")) as server:
        chat(server, [QUESTION], extra_body={"documents": [{"text": "A fact."}]})
        assert server.prompt == "A fact."


def test_a_flag_overrides_the_templates_format_and_variables(tmp_path):
    settings = {"tool_call_parser": "hermes", "default_chat_template_kwargs": {"thinking": True}}
    with ScriptedServer(*text_model(tmp_path, TEMPLATES["deepseek_v31"], **settings)) as server:
        assert server.model.tool_format is TOOL_FORMATS["hermes"]
        chat(server, [QUESTION])
        assert server.prompt.endswith(":<think>")
        chat(server, [QUESTION], extra_body={"chat_template_kwargs": {"thinking": False}})
        assert server.prompt.endswith(":</think>")


def test_a_template_that_does_not_compile_is_refused_at_start_up(tmp_path):
    with pytest.raises(ValueError, match="line 2 of the chat template"):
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
