"""Translates the items and tools of the Responses API to neutral messages and tools."""

import json
from typing import NamedTuple

from lockstep.frontend.errors import ApiError
from lockstep.frontend.openai.responses import schema
from lockstep.frontend.protocol.options import MAX_TOOLS
from lockstep.frontend.protocol.parameters import ParameterParser
from lockstep.frontend.protocol.request import Message, Tool, ToolCall, ToolChoice
from lockstep.frontend.tools.json_stream import decode_arguments

# A custom tool takes free text. The model sees it as a function with this one argument.
CUSTOM_KEY = "input"
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_KEY: {"type": "string"}},
    "required": [CUSTOM_KEY],
    "additionalProperties": False,
}


class ToolIdentity(NamedTuple):
    """How a call to a tool is reported."""

    name: str
    namespace: str | None
    is_custom: bool


def to_messages(items: list[schema.Item]) -> list[Message]:
    """An assistant's turn is several items: its reasoning, its text, and each of its calls."""
    messages: list[Message] = []

    def turn(is_new: bool = False) -> Message:
        if is_new or not messages or messages[-1].role != "assistant":
            messages.append(Message("assistant"))
        return messages[-1]

    for item in items:
        if item.type == "reasoning":
            reasoning = _text(item.content or item.summary)
            turn().reasoning = (turn().reasoning or "") + reasoning or None
        elif item.type in ("function_call", "custom_tool_call"):
            custom = json.dumps({CUSTOM_KEY: item.input or ""})
            arguments = item.arguments or "" if item.type == "function_call" else custom
            name = _full_name(_needed(item, "name"), item.namespace)
            turn().tool_calls.append(ToolCall(item.call_id or "", name, arguments))
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append(Message("tool", _text(item.output), tool_call_id=item.call_id))
        elif _needed(item, "role") == "assistant":
            # Text that follows other text is a new turn, unless a call stands between them.
            turn(is_new=bool(turn().content and not turn().tool_calls)).content += _text(
                item.content
            )
        else:
            messages.append(
                Message("user" if item.role == "user" else "system", _text(item.content))
            )
    return messages


def to_tools(
    given: list[schema.Tool], parameters: ParameterParser, namespace: str | None = None
) -> list[tuple[Tool, ToolIdentity]]:
    """Return the tools that the client runs. Those that OpenAI's servers would run are left out."""
    tools = []
    for tool in given:
        if tool.type not in ("function", "custom", "namespace"):
            parameters.ignore(f"tools.{tool.type}")
            continue
        name = _needed(tool, "name")
        full_name, is_custom = _full_name(name, namespace), tool.type == "custom"
        if tool.type == "namespace":
            inner = to_tools(tool.tools or [], parameters, full_name)
            if inner and tool.description:  # Templates know only tools, so the first one has it.
                first, about = inner[0][0], f"About all `{full_name}` tools: {tool.description}"
                first.description = "\n\n".join(filter(None, [first.description, about]))
            tools += inner
        elif is_custom:
            custom = Tool(
                full_name, _custom_description(tool), CUSTOM_PARAMETERS, text_key=CUSTOM_KEY
            )
            tools.append((custom, ToolIdentity(name, namespace, is_custom)))
        else:
            function = Tool(full_name, tool.description, tool.parameters, tool.strict)
            tools.append((function, ToolIdentity(name, namespace, is_custom)))
    if len(tools) > MAX_TOOLS:
        raise ApiError(f"There are more than {MAX_TOOLS} tools.", param="tools")
    return tools


def to_tool_choice(body: schema.ResponsesRequest) -> ToolChoice:
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, str):
        return ToolChoice(choice, None, parallel)
    if choice.type != "allowed_tools":
        return ToolChoice("required", [choice.name or ""], parallel=False)
    names = [tool.name for tool in choice.tools or () if tool.name]
    return ToolChoice(choice.mode or "auto", names, parallel)


def custom_input(arguments: str) -> str:
    """Return a custom tool's text, under whichever key the model put it. Other JSON is the text."""
    values = decode_arguments(arguments, partial_strings=True)
    if len(values) == 1 and isinstance(text := next(iter(values.values())), str):
        return text
    if isinstance(text := values.get(CUSTOM_KEY), str):
        return text
    return arguments if values else ""


def _custom_description(tool: schema.Tool) -> str | None:
    if not (grammar := (tool.format or {}).get("definition")):
        return tool.description
    return (
        f"{tool.description or ''}\n\n`{CUSTOM_KEY}` must follow this grammar:\n{grammar}".strip()
    )


def _full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def _text(content: str | list[schema.Part] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part.text or part.refusal or "" for part in content)
    return content or ""


def _needed(owner: schema.Item | schema.Tool, field: str) -> str:
    if not (value := getattr(owner, field)):
        param = "input" if isinstance(owner, schema.Item) else "tools"
        raise ApiError(f"A {owner.type or 'message'} in `{param}` needs `{field}`.", param=param)
    return str(value)
