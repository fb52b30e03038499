"""Chat templates with the traits of the published ones, by the tool format that each implies."""

import pytest

# ruff: noqa: RUF001
OPEN, CLOSE = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
BEGIN, SEPARATOR, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
ARGUMENTS = "{% for key, value in c.function.arguments | items %}"
VALUE = "{{ value if value is string else value | tojson }}"
SWITCHED_OFF = "enable_thinking is defined and not enable_thinking"
ONE_SYSTEM = (
    "{% for m in messages[1:] if m.role == 'system' %}"
    "{{ raise_exception('one system message') }}{% endfor %}"
)
JSON_ARGUMENTS = "{{ c.function.arguments | tojson }}"
ONE_CALL = "{% if not loop.first %}{{ raise_exception('one call at a time') }}{% endif %}"
NINE_CHARACTERS = (
    "{% for m in messages if m.role == 'tool' and m.tool_call_id | length != 9 %}"
    "{{ raise_exception('an id has nine characters') }}{% endfor %}"
)
THINKS_IF_ON = f"{{% if {SWITCHED_OFF} %}}<think></think>{{% endif %}}"
# These formats differ little from another one, whose tests stand for theirs in a quick run.
VARIANTS = ("deepseek_v32", "mistral_v11", "mistral_v13", "nemotron_json", "hy_v4")


def with_variants_slow(names):
    return [pytest.param(n, marks=[pytest.mark.slow] * (n in VARIANTS)) for n in names]


def template(call, prompt, head=TOOLS, before_thinking="", calls=("", "")):
    """Line breaks are written as expressions, since Jinja is set to trim those after a tag."""
    source = (
        head + "{% for m in messages %}<|turn|>{{ m.role }}:"
        "{% if m.role == 'assistant' %}" + before_thinking + "{% if m.reasoning_content %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + calls[0] + "{% for c in m.tool_calls %}" + call + "{% endfor %}"
        + calls[1] + "{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant:" + prompt + "{% endif %}"
    )  # fmt: skip
    return source.replace("\n", "{{ '\\n' }}")


def glm_call(gap, after_name=""):
    argument = f"<arg_key>{{{{ key }}}}</arg_key>{gap}<arg_value>{VALUE}</arg_value>{gap}"
    name = "{{ c.function.name }}" + after_name
    return f"<tool_call>{name}{gap}{ARGUMENTS}{argument}{{% endfor %}}</tool_call>"


def hunyuan(gap, after_name, default, efforts):
    head = (
        f"{{% set effort = reasoning_effort | default('{default}') %}}"
        f"{{{{ raise_exception('no such effort') if effort not in {efforts} }}}}"
        "Effort: {{ effort }}."
    )
    prompt = "<think>{{ '</think>' if effort == 'no_think' }}"
    calls = f"<tool_calls>{gap}", "</tool_calls>"
    return template(glm_call(gap, after_name) + gap, prompt, head + TOOLS, calls=calls)


TEMPLATES = {
    # The model itself begins to think.
    "hermes": template(
        '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
        "{{ c.function.arguments | tojson }}}\n</tool_call>",
        f"{{% if {SWITCHED_OFF} %}}<think>\n\n</think>\n\n{{% endif %}}",
    ),
    # The prompt begins to think, and only the first message may be a system message.
    "qwen3_coder": template(
        f"<tool_call>\n<function={{{{ c.function.name }}}}>\n{ARGUMENTS}<parameter={{{{ key }}}}>\n"
        f"{VALUE}\n</parameter>\n{{% endfor %}}</function>\n</tool_call>",
        f"<think>\n{{% if {SWITCHED_OFF} %}}\n</think>\n\n{{% endif %}}",
        head=ONE_SYSTEM + TOOLS,
    ),
    # The model writes a line break before it thinks.
    "glm45": template(
        glm_call("\n"),
        f"{{% if {SWITCHED_OFF} %}}\n<think></think>{{% endif %}}",
        before_thinking="\n",
    ),
    # The template reads the effort.
    "glm47": template(
        glm_call(""),
        f"{{{{ '</think>' if {SWITCHED_OFF} else '<think>' }}}}",
        head="{% if reasoning_effort %}Effort: {{ reasoning_effort }}{% endif %}" + TOOLS,
    ),
    # These two take only some efforts, of which one is their switch.
    "hy_v3": hunyuan("\n", "<tool_sep>", "no_think", ["no_think", "low", "high"]),
    "hy_v4": hunyuan("", "", "high", ["no_think", "high", "max"]),
    # It shows no tools, adds the arguments to a string, and has no switch for thinking.
    "deepseek_v3": template(
        f"{BEGIN}function{SEPARATOR}{{{{ c.function.name }}}}\n```json\n"
        f"{{{{ '' + c.function.arguments }}}}\n```{END}",
        "<think>\n",
        head="",
        calls=(OPEN, CLOSE),
    ),
    # It shows no tools, and its switch has another name and is off.
    "deepseek_v31": template(
        f"{BEGIN}{{{{ c.function.name }}}}{SEPARATOR}{{{{ c.function.arguments | tojson }}}}{END}",
        "{{ '<think>' if thinking else '</think>' }}",
        head="",
        calls=(OPEN, CLOSE),
    ),
    # It names a call only by its id.
    "kimi_k2": template(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
        f"{JSON_ARGUMENTS}<|tool_call_end|>",
        THINKS_IF_ON,
        calls=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    ).replace("{{ m.content }}", "{{ m.content }}{{ ' for ' ~ m.tool_call_id if m.tool_call_id }}"),
    # It always begins to think.
    "minimax_m2": template(
        f'<invoke name="{{{{ c.function.name }}}}">\n{ARGUMENTS}<parameter name="{{{{ key }}}}">'
        f"{VALUE}</parameter>\n{{% endfor %}}</invoke>\n",
        "<think>\n",
        calls=("\n<minimax:tool_call>\n", "</minimax:tool_call>"),
    ),
    # The calls are one JSON list.
    "nemotron_json": template(
        '{{ c.function | tojson }}{{ "" if loop.last else ", " }}',
        "",
        calls=("<TOOLCALL>[", "]</TOOLCALL>"),
    ),
    # It refuses a second call in a message.
    "llama3_json": template(
        ONE_CALL + '{"name": "{{ c.function.name }}", "parameters": ' + JSON_ARGUMENTS + "}", ""
    ),
    # These three refuse ids of another length.
    "mistral": template(
        '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ "" if loop.last else ", " }}',
        "",
        head=NINE_CHARACTERS + TOOLS,
        calls=("[TOOL_CALLS] [", "]"),
    ),
    "mistral_v11": template(
        "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]" + JSON_ARGUMENTS,
        "",
        head=NINE_CHARACTERS + TOOLS,
    ),
    "mistral_v13": template(
        "[TOOL_CALLS]{{ c.function.name }}[ARGS]" + JSON_ARGUMENTS, "", head=NINE_CHARACTERS + TOOLS
    ),
}

# As in gpt-oss's template, the first message has the effort, and says whether there are tools.
HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}"
    "{{ '. Calls go to commentary.' if tools }}<|end|>"
    "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content | tojson }}<|end|>"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)

TURN = "<|turn|>{{ m.role }}:{{ m.content }}<|end|>"
PROMPT = "{{ '<|turn|>assistant:' if add_generation_prompt }}"
# Each of these would lose a part of some conversations, or would change a client's text.
AWKWARD = {
    "only the last system message": (
        "{% for m in (messages | selectattr('role', 'eq', 'system') | list)[-1:] %}" + TURN
        + "{% endfor %}{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}"
        + PROMPT
    ),
    "no system message": (
        "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}" + PROMPT
    ),
    "no results": "{% for m in messages if m.role != 'tool' %}" + TURN + "{% endfor %}" + PROMPT,
    "tools only without a system message": TEMPLATES["hermes"].replace(
        "{% if tools %}", "{% if tools and messages[0].role != 'system' %}"
    ),
    "no text beside a call": TEMPLATES["hermes"].replace(
        "{{ m.content }}", "{{ m.content if not m.tool_calls }}"
    ),
    "text only beside the first call": TEMPLATES["hermes"].replace(
        "{{ m.content }}",
        "{{ m.content if not (m.tool_calls and messages[:loop.index0] | selectattr('tool_calls')"
        " | list) }}",
    ),
    "no text beside a call, and turns must alternate": (
        "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}"
        "{% endif %}{% endfor %}"
        + TEMPLATES["hermes"].replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")
    ),
    "trims and joins": (
        "{% for m in messages %}{{ '<|turn|>' if m.role == 'assistant' }}{{ m.content | trim }}"
        "{% endfor %}" + PROMPT
    ),
    "drops a switch": TEMPLATES["hermes"].replace(
        "{{ m.content }}", "{{ m.content.replace('/no_think', '') }}"
    ),
    "escapes": TEMPLATES["hermes"].replace("{{ m.content }}", "{{ m.content | tojson }}"),
}  # fmt: skip
