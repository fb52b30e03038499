"""What the encodings of DeepSeek-V3.2 and V4 share. Their checkpoints have no chat template."""

import json
from pathlib import Path
from typing import ClassVar

from lockstep.frontend.checkpoint_files import string_constants
from lockstep.frontend.protocol.options import Json
from lockstep.frontend.text.think_tags import END_THINK, THINK
from lockstep.frontend.tools.base import Call
from lockstep.frontend.tools.dsml import MARK, Dsml

BEGIN, END, USER, ASSISTANT = (
    f"<\uff5c{name}\uff5c>".replace(" ", "\u2581")
    for name in ("begin of sentence", "end of sentence", "User", "Assistant")
)
EXAMPLE = Call("TOOL_NAME", {"A_STRING": "text as it is", "ANY_OTHER": ["JSON"]})


class DeepSeekEncoding:
    """Thinking is off unless the variable `thinking` or `enable_thinking` turns it on.

    The instructions that the model was trained on are strings in the publisher's encoder. Others
    stand in for them where a checkpoint comes without that file.
    """

    published_encoder: ClassVar[str]
    tools_constant: ClassVar[str]  # The name of its string that explains the tools.
    tool_format: ClassVar[Dsml]

    def __init__(self, folder: Path) -> None:
        self.reserved_names: set[str] = set()
        self._published = string_constants(folder / self.published_encoder)
        self.source = f"{self.published_encoder} {self._published}"
        stand_in = (
            "## Tools\n\nTo call tools, write a block of this form, after any reasoning:\n\n"
            f"{self.tool_format.render([EXAMPLE])}\n\n"
            "These are the tools, with the schemas that their parameters must fit:\n\n"
            "{tool_schemas}\n"
        )
        self._about_tools = (
            self._published.get(self.tools_constant, stand_in)
            .replace("{dsml_token}", MARK)
            .replace("{thinking_start_token}", THINK)
            .replace("{thinking_end_token}", END_THINK)
        )

    def _is_thinking(self, variables: Json) -> bool:
        return bool(variables.get("thinking") or variables.get("enable_thinking"))

    def _tools_section(self, tools: list[Json]) -> str:
        schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        return "\n\n" + self._about_tools.replace("{tool_schemas}", schemas) if tools else ""

    def _answer(self, message: Json, with_reasoning: bool, continued: bool) -> str:
        """Return an assistant's message, from its reasoning on."""
        content, parts = message["content"], []
        if not (continued and content.startswith(THINK)):
            parts += [THINK, message.get("reasoning_content", "")] if with_reasoning else []
            parts.append(END_THINK)
        parts.append(content)
        if calls := [Call(**call["function"]) for call in message.get("tool_calls", ())]:
            parts += "\n\n", self.tool_format.render(calls)
        return "".join(parts) + ("" if continued else END)
