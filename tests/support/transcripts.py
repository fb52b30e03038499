"""Two calls in each tool format: `weather(city="Oslo", days=2)`, and `now()`."""

# ruff: noqa: RUF001
OSLO = '{"city": "Oslo", "days": 2}'
LISTED = f'[{{"name": "weather", "arguments": {OSLO}}}, {{"name": "now", "arguments": {{}}}}]'
INVOKES = """
<｜DSML｜invoke name="weather">
<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>
<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>
</｜DSML｜invoke>
<｜DSML｜invoke name="now">

</｜DSML｜invoke>
"""
TRANSCRIPTS = {
    "deepseek_v3": (
        "<｜tool▁calls▁begin｜>"
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{OSLO}\n```<｜tool▁call▁end｜>\n"
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>"
    ),
    "deepseek_v31": (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{OSLO}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "deepseek_v32": f"<｜DSML｜function_calls>{INVOKES}</｜DSML｜function_calls>",
    "deepseek_v4": f"<｜DSML｜tool_calls>{INVOKES}</｜DSML｜tool_calls>",
    "glm45": (
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n"
        "<tool_call>now\n</tool_call>"
    ),
    "glm47": (
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><tool_call>now</tool_call>"
    ),
    "granite": f"<|tool_call|>{LISTED}",
    "hermes": (
        f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    ),
    "hy_v3": (
        "<tool_calls>\n<tool_call>weather<tool_sep>\n<arg_key>city</arg_key>\n"
        "<arg_value>Oslo</arg_value>\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n"
        "</tool_call>\n<tool_call>now<tool_sep>\n</tool_call>\n</tool_calls>"
    ),
    "hy_v4": (
        "<tool_calls><tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>"
        "<tool_call>now</tool_call></tool_calls>"
    ),
    "kimi_k2": (
        "<|tool_calls_section_begin|>"
        f"<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{OSLO}<|tool_call_end|>"
        "<|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>"
    ),
    "llama3_json": (
        f'{{"name": "weather", "parameters": {OSLO}}}\n{{"name": "now", "parameters": {{}}}}'
    ),
    "minimax_m2": (
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Oslo</parameter>\n'
        '<parameter name="days">2</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n'
        "</minimax:tool_call>"
    ),
    "mistral": (
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {OSLO}, "id": "26d11f7d6"}}, '
        '{"name": "now", "arguments": {}, "id": "472f269b9"}]'
    ),
    "mistral_v11": (
        f"[TOOL_CALLS]weather[CALL_ID]26d11f7d6[ARGS]{OSLO}[TOOL_CALLS]now[CALL_ID]472f269b9[ARGS]{{}}"
    ),
    "mistral_v13": f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]now[ARGS]{{}}",
    "nemotron_json": f"<TOOLCALL>{LISTED}</TOOLCALL>",
    # A call ends the turn, so there is only one.
    "openai": f"<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>{OSLO}",
    "qwen3_coder": (
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>"
    ),
}
