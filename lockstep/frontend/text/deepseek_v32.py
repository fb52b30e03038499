"""DeepSeek-V3.2's encoding of a conversation."""

from lockstep.frontend.protocol.options import Json
from lockstep.frontend.text.deepseek import ASSISTANT, BEGIN, USER, DeepSeekEncoding
from lockstep.frontend.text.think_tags import END_THINK, THINK
from lockstep.frontend.tools.dsml import Dsml


class DeepSeekV32Renderer(DeepSeekEncoding):
    """Unlike in V4, results stand inside the assistant's turn, which goes on after them."""

    published_encoder = "encoding/encoding_dsv32.py"
    tools_constant = "TOOLS_SYSTEM_TEMPLATE"
    tool_format = Dsml("function_calls")

    def reads(self, name: str) -> bool:
        return name == "tool_calls"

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
        last_user = max((at for at, role in enumerate(roles) if role == "user"), default=-1)
        parts = [BEGIN, "" if roles[0] == "system" else self._tools_section(tools)]
        steps = zip(messages, [None, *roles], [*roles[1:], None], strict=False)
        for at, (message, before, after) in enumerate(steps):
            role, content = roles[at], message["content"]
            if role == "system":
                parts += content, self._tools_section(tools) if at == 0 else ""
            elif role == "user":
                parts += USER, content
                if after == "user":  # Every message of the user's begins a turn, here an empty one.
                    parts += ASSISTANT, END_THINK
            elif role == "assistant":
                continued = continue_final_message and after is None
                parts.append("" if before == "tool" else ASSISTANT)
                parts.append(self._answer(message, thinking and at > last_user, continued))
            else:
                parts.append("" if before == "tool" else "\n\n<function_results>")
                parts.append(f"\n<result>{content}</result>")
                parts.append("" if after == "tool" else "\n</function_results>\n\n")
                parts.append(END_THINK if after == "user" else "")
        if add_generation_prompt:
            parts += "" if roles[-1] == "tool" else ASSISTANT, THINK if thinking else END_THINK
        return "".join(parts)
