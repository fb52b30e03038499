"""Chat templates with the traits of the published ones, by the tool format that each implies."""

from lockstep.frontend.tools.deepseek import BEGIN, CLOSE, END, OPEN, SEPARATOR

TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
ARGUMENTS = "{% for key, value in c.function.arguments | items %}"
VALUE = "{{ value if value is string else value | tojson }}"
SWITCHED_OFF = "enable_thinking is defined and not enable_thinking"
ONE_SYSTEM = (
    "{% for m in messages[1:] if m.role == 'system' %}"
    "{{ raise_exception('one system message') }}{% endfor %}"
)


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


def glm_call(gap):
    argument = f"<arg_key>{{{{ key }}}}</arg_key>{gap}<arg_value>{VALUE}</arg_value>{gap}"
    return (
        f"<tool_call>{{{{ c.function.name }}}}{gap}{ARGUMENTS}{argument}{{% endfor %}}</tool_call>"
    )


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
}
