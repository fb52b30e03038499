"""DeepSeek-V4's encoding of a conversation."""

from lockstep.frontend.protocol.options import Json
from lockstep.frontend.text.deepseek import ASSISTANT, BEGIN, USER, DeepSeekEncoding
from lockstep.frontend.text.think_tags import END_THINK, THINK
from lockstep.frontend.tools.dsml import Dsml

MAX_EFFORT = "Reasoning Effort: maximum. Think each step through and check it.\n\n"


class DeepSeekV4Renderer(DeepSeekEncoding):
    published_encoder = "encoding/encoding_dsv4.py"
    tools_constant = "TOOLS_TEMPLATE"
    tool_format = Dsml("tool_calls")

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
        thinking = self._is_thinking(variables)
        roles = [message["role"] for message in messages]
        # Earlier turns keep their reasoning only in a conversation that has tools.
        keeps_reasoning = bool(tools) or not variables.get("drop_thinking", True)
        last_user = max(
            (at for at, role in enumerate(roles) if role in ("user", "tool")), default=0
        )
        parts = [BEGIN]
        if thinking and variables.get("reasoning_effort") in ("xhigh", "max"):
            parts.append(self._published.get("REASONING_EFFORT_MAX", MAX_EFFORT))
        if roles[0] != "system":
            parts.append(self._tools_section(tools))
        for at, message in enumerate(messages):
            role, content = roles[at], message["content"]
            after_user = at > 0 and roles[at - 1] in ("user", "tool")
            if role == "system":
                parts += content, self._tools_section(tools) if at == 0 else ""
            elif role == "assistant":
                with_reasoning = thinking and (keeps_reasoning or at > last_user)
                continued = continue_final_message and at == len(messages) - 1
                parts += ASSISTANT, self._answer(message, with_reasoning, continued)
            else:
                parts.append("\n\n" if after_user else USER)
                parts.append(f"<tool_result>{content}</tool_result>" if role == "tool" else content)
        if add_generation_prompt:
            parts += ASSISTANT, THINK if thinking else END_THINK
        return "".join(parts)
