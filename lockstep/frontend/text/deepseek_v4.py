"""DeepSeek-V4's encoding of a conversation. Its checkpoints have no chat template."""

import ast
import json
from pathlib import Path

from lockstep.frontend.protocol.options import Json
from lockstep.frontend.tools.base import Call
from lockstep.frontend.tools.dsml import MARK, Dsml

BEGIN, END, USER, ASSISTANT = (
    f"<\uff5c{name}\uff5c>".replace(" ", "\u2581")
    for name in ("begin of sentence", "end of sentence", "User", "Assistant")
)
THINK, END_THINK = "<think>", "</think>"
# The publisher's encoder. Two of its strings are instructions that the model was trained on.
PUBLISHED_ENCODER = "encoding/encoding_dsv4.py"
EXAMPLE = Dsml().render([Call("TOOL_NAME", {"A_STRING": "text as it is", "ANY_OTHER": ["JSON"]})])
# These stand in for them where a checkpoint comes without that file.
INSTRUCTIONS = {
    "TOOLS_TEMPLATE": (
        f"## Tools\n\nTo call tools, write a block of this form, after any reasoning:\n\n{EXAMPLE}"
        "\n\nThese are the tools, with the schemas that their parameters must fit:\n\n"
        "{tool_schemas}\n"
    ),
    "REASONING_EFFORT_MAX": "Reasoning Effort: maximum. Think each step through and check it.\n\n",
}


class DeepSeekV4Renderer:
    """Thinking is off unless the variable `thinking` or `enable_thinking` turns it on."""

    def __init__(self, folder: Path) -> None:
        self.reserved_names: set[str] = set()
        texts = INSTRUCTIONS | _string_constants(folder / PUBLISHED_ENCODER)
        self._max_effort = texts["REASONING_EFFORT_MAX"]
        self._about_tools = (
            texts["TOOLS_TEMPLATE"]
            .replace("{dsml_token}", MARK)
            .replace("{thinking_start_token}", THINK)
            .replace("{thinking_end_token}", END_THINK)
        )

    def reads(self, name: str) -> bool:
        return name in ("tool_calls", "reasoning_effort")

    def render(
        self,
        messages: list[Json],
        tools: list[Json],
        variables: Json,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
    ) -> str:
        thinking = variables.get("thinking") or variables.get("enable_thinking")
        roles = [message["role"] for message in messages]
        # Earlier turns keep their reasoning only in a conversation that has tools.
        keeps_reasoning = tools or not variables.get("drop_thinking", True)
        last_user = max(
            (at for at, role in enumerate(roles) if role in ("user", "tool")), default=0
        )
        parts = [BEGIN]
        if thinking and variables.get("reasoning_effort") in ("xhigh", "max"):
            parts.append(self._max_effort)
        if roles[0] != "system":
            parts.append(self._tools_section(tools))
        for at, message in enumerate(messages):
            role, content = roles[at], message["content"]
            after_user = at > 0 and roles[at - 1] in ("user", "tool")
            continued = continue_final_message and at == len(messages) - 1
            if role == "system":
                parts += content, self._tools_section(tools) if at == 0 else ""
            elif role == "assistant":
                parts.append(ASSISTANT)
                if not (continued and content.startswith(THINK)):
                    if thinking and (keeps_reasoning or at > last_user):
                        parts += THINK, message.get("reasoning_content", "")
                    parts.append(END_THINK)
                parts += content, _calls_section(message), "" if continued else END
            else:
                parts.append("\n\n" if after_user else USER)
                parts.append(f"<tool_result>{content}</tool_result>" if role == "tool" else content)
        if add_generation_prompt:
            parts += ASSISTANT, THINK if thinking else END_THINK
        return "".join(parts)

    def _tools_section(self, tools: list[Json]) -> str:
        schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        return "\n\n" + self._about_tools.replace("{tool_schemas}", schemas) if tools else ""


def _calls_section(message: Json) -> str:
    calls = [Call(**call["function"]) for call in message.get("tool_calls", ())]
    return "\n\n" + Dsml().render(calls) if calls else ""


def _string_constants(path: Path) -> dict[str, str]:
    """Return the strings that a Python file assigns to names. The file is parsed, never run."""
    statements = ast.parse(path.read_bytes(), path.name).body if path.exists() else []
    constants = {}
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str(text))):
                constants[name] = text
    return constants
