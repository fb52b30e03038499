"""Finds out what a chat template can do, by rendering a few small conversations with it."""

import json
import re
from typing import Literal, NamedTuple

import jinja2

from lockstep.frontend.protocol.options import Json
from lockstep.frontend.text.renderers import Renderer
from lockstep.frontend.tools import TOOL_FORMATS
from lockstep.frontend.tools.base import Call, ToolFormat

CALL = Call("probe_tool", {"probe_key": "probe value"})
SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string"}}}
TOOL = {
    "type": "function",
    "function": {"name": CALL.name, "description": "", "parameters": SCHEMA},
}
USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
SYSTEM, SECOND_SYSTEM = ({"role": "system", "content": f"probe rule {n}"} for n in (1, 2))


class TemplateTraits(NamedTuple):
    shows_tools: bool
    # In which form it takes an earlier call's arguments. None if it leaves earlier calls out.
    arguments_as: Literal["object", "text"] | None
    tool_format: ToolFormat | None  # The format in which it writes those calls, if a known one.
    allows_second_system: bool
    allows_late_system: bool
    before_reasoning: str  # The white space that the model is to write before <think>.


def read_traits(renderer: Renderer) -> TemplateTraits:
    """Raises ValueError if the template cannot be compiled."""

    def render(*messages: Json, tools: bool = False, prompt: bool = False) -> str:
        """Return the text, which is empty if the template refuses the messages."""
        try:
            return renderer.render(list(messages), [TOOL] if tools else [], {}, prompt)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno} of the chat template: {error.message}") from None
        except Exception:  # A template can raise any of Python's exceptions.
            return ""

    def render_call(arguments: object) -> str:
        function = {"name": CALL.name, "arguments": arguments}
        call = {"id": "call00001", "type": "function", "function": function}
        return render(USER, ANSWER | {"tool_calls": [call]})

    arguments_as: Literal["object", "text"] | None = "object"
    with_call = render_call(CALL.arguments)
    if not with_call or repr(CALL.arguments) in with_call:
        arguments_as, with_call = "text", render_call(json.dumps(CALL.arguments))
    if not renderer.reads("tool_calls") or with_call in ("", render(USER, ANSWER)):
        arguments_as = None

    with_tools, prompt = render(USER, tools=True), render(USER, prompt=True)
    turn = render(USER, ANSWER | {"reasoning_content": "Hm"}).removeprefix(prompt)
    before_reasoning = re.match(r"(\s*)<think>", turn)
    return TemplateTraits(
        shows_tools=with_tools != render(USER),
        arguments_as=arguments_as,
        tool_format=_format_of(with_call),
        allows_second_system=SECOND_SYSTEM["content"] in render(SYSTEM, SECOND_SYSTEM, USER),
        allows_late_system=SYSTEM["content"] in render(USER, ANSWER, SYSTEM, USER),
        before_reasoning=before_reasoning[1] if before_reasoning else "",
    )


def _format_of(text: str) -> ToolFormat | None:
    """Return the format of the call in `text`: one that writes it exactly, or else nearly so."""
    for normalize in (str, lambda text: "".join(text.split())):
        for tool_format in TOOL_FORMATS.values():
            if normalize(tool_format.render([CALL])) in normalize(text):
                return tool_format
    return None
