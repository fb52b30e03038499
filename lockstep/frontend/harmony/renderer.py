"""Writes gpt-oss's prompt as OpenAI's `harmony` library does, which is how it was trained.

The checkpoint's chat template gives only the first message, which names the model, the date and
the effort. It would escape a tool's result as JSON, and show a nested parameter as `any`.
"""

import json

from lockstep.frontend.harmony.typescript import declare_functions
from lockstep.frontend.protocol.options import Json
from lockstep.frontend.text.renderers import Renderer
from lockstep.frontend.tools.harmony import (
    ASSISTANT,
    CALL,
    CHANNEL,
    END,
    MESSAGE,
    RETURN,
    START,
    call_header,
)

# The model knows only low, medium and high.
NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
# The first message says where calls go if there is any tool.
ANY_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}


class HarmonyRenderer:
    def __init__(self, template: Renderer) -> None:
        self._template = template
        self.reserved_names, self.source = template.reserved_names, template.source

    def reads(self, name: str) -> bool:
        return name == "tool_calls" or self._template.reads(name)

    def render(
        self,
        messages: list[Json],
        tools: list[Json],
        variables: Json,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
    ) -> str:
        first = next((at for at, m in enumerate(messages) if m["role"] != "system"), len(messages))
        instructions = "\n\n".join(message["content"] for message in messages[:first])
        parts = [self._system_message(bool(tools), variables), _developer(instructions, tools)]
        answers = (at for at, message in enumerate(messages) if _is_answer(message))
        last_answer, called = max(answers, default=-1), None
        for at, message in enumerate(messages[first:], first):
            role, content = message["role"], message["content"]
            if role == "system":
                parts.append(_developer(content, []))
            elif role == "user":
                name = f":{message['name']}" if message.get("name") else ""
                parts.append(f"{START}user{name}{MESSAGE}{content}{END}")
            elif role == "tool":
                if called is None:
                    raise ValueError("a tool's result follows no call")
                header = f"{START}functions.{called} to=assistant{CHANNEL}commentary"
                parts.append(f"{header}{MESSAGE}{content}{END}")
            else:
                is_last = at == len(messages) - 1 and not add_generation_prompt
                ending = END if not is_last else "" if continue_final_message else RETURN
                parts.append(_turn(message, at > last_answer or is_last, ending))
                called = None if _is_answer(message) else _call(message)["name"]
        if continue_final_message and not _is_answer(messages[-1]):
            raise ValueError("only an assistant's text can be continued")
        return "".join(parts) + (ASSISTANT if add_generation_prompt else "")

    def _system_message(self, has_tools: bool, variables: Json) -> str:
        is_off = variables.get("enable_thinking") is False
        if effort := "none" if is_off else variables.get("reasoning_effort"):
            variables = variables | {"reasoning_effort": NEAREST_EFFORTS.get(effort, effort)}
        user = {"role": "user", "content": ""}
        text = self._template.render([user], [ANY_TOOL] * has_tools, variables)
        return text.partition(END)[0] + END if text.startswith(f"{START}system") else ""


def _developer(instructions: str, tools: list[Json]) -> str:
    sections = ["# Instructions", instructions] if instructions else []
    if tools:
        sections += "# Tools", declare_functions([tool["function"] for tool in tools])
    text = "\n\n".join(sections)
    return text and f"{START}developer{MESSAGE}{text}{END}"


def _turn(message: Json, shows_reasoning: bool, ending: str) -> str:
    """Return the messages of an assistant's turn. Text before a call is its preamble."""
    reasoning, content = message.get("reasoning_content"), message["content"]
    text = _on_channel("analysis", reasoning, END) if reasoning and shows_reasoning else ""
    if _is_answer(message):
        return text + _on_channel("final", content, ending)
    call = _call(message)
    text += _on_channel("commentary", content, END) if content.strip() else ""
    arguments = json.dumps(call["arguments"], ensure_ascii=False)
    return f"{text}{call_header(call['name'])}{arguments}{CALL}"


def _on_channel(channel: str, text: str, ending: str) -> str:
    return f"{ASSISTANT}{CHANNEL}{channel}{MESSAGE}{text}{ending}"


def _is_answer(message: Json) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _call(message: Json) -> Json:
    """A call ends the turn, so there is only one."""
    (call,) = message["tool_calls"]
    return dict(call["function"])
