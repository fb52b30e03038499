"""Finds out what a chat template can do, by rendering a few small conversations with it."""

import json
import re
from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import jinja2

from lockstep.frontend.protocol.options import Effort, Json
from lockstep.frontend.text.renderers import Renderer
from lockstep.frontend.tools import TOOL_FORMATS
from lockstep.frontend.tools.base import Call, ToolFormat
from lockstep.frontend.tools.hunyuan import SUFFIXED_TAG

CALL, SECOND_CALL = (Call("probe_tool", {"probe_key": f"probe value {n}"}) for n in (1, 2))
CALL_ID = "call00001"  # Mistral's templates refuse an id of any other length.
SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string"}}}
TOOL = {
    "type": "function",
    "function": {"name": CALL.name, "description": "", "parameters": SCHEMA},
}
USER, ANSWER = ({"role": role, "content": f"probe {role}"} for role in ("user", "assistant"))
SYSTEM, SECOND_SYSTEM = ({"role": "system", "content": f"probe rule {n}"} for n in (1, 2))
RESULT = {"role": "tool", "content": "probe result", "tool_call_id": CALL_ID}

OFF_EFFORTS = "none", "no_think"
EFFORTS = get_args(Effort)[1:]  # The others, from least to most.

ArgumentsAs = Literal["object", "text"]


class TemplateTraits(NamedTuple):
    shows_tools: bool
    # In which form it takes an earlier call's arguments. None if it leaves earlier calls out.
    arguments_as: ArgumentsAs | None
    tool_format: ToolFormat | None  # The format in which it writes those calls, if a known one.
    allows_second_call: bool  # In one message.
    # Where the text that stands beside a call must go, if the template would lose it there.
    text_of_call_in: Literal["own turn", "result"] | None
    shows_results: bool
    # Which of the user's messages must hold the system message, if the template would lose it.
    system_in: Literal["first", "last"] | None
    allows_second_system: bool
    allows_late_system: bool
    before_reasoning: str  # The white space that the model is to write before <think>.
    # If it refuses some values of `reasoning_effort`, those that it takes. Otherwise none.
    efforts: tuple[str, ...]


def read_traits(renderer: Renderer) -> TemplateTraits:
    """Raises ValueError if the template cannot be compiled."""

    def render(*messages: Json, tools: bool = False, prompt: bool = False, **more: str) -> str:
        """Return the text, which is empty if the template refuses the messages."""
        try:
            return renderer.render(list(messages), [TOOL] if tools else [], more, prompt)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno} of the chat template: {error.message}") from None
        except Exception:  # A template can raise any of Python's exceptions.
            return ""

    def shows_all(*messages: Json, tools: bool = False) -> bool:
        text = render(*messages, tools=tools)
        return all(message["content"] in text for message in messages) and (
            not tools or CALL.name in text
        )

    form: ArgumentsAs = "object"
    with_call = render(USER, _calling([CALL], form))
    if not with_call or repr(CALL.arguments) in with_call:
        form = "text"
        with_call = render(USER, _calling([CALL], form))
    shows_calls = renderer.reads("tool_calls") and with_call not in ("", render(USER, ANSWER))
    called = _calling([CALL], form) if shows_calls else ANSWER
    with_two_calls = render(USER, _calling([CALL, SECOND_CALL], form))

    system_in: Literal["first", "last"] | None = None
    if SYSTEM["content"] not in render(SYSTEM, USER):
        system_in = "first"
    elif SYSTEM["content"] not in (render(SYSTEM, USER, called, RESULT) or SYSTEM["content"]):
        system_in = "last"

    text_of_call_in: Literal["own turn", "result"] | None = None
    texts = [{"content": f"probe text {n}"} for n in (1, 2)]
    beside = [each for text in texts for each in (called | text, RESULT)]
    loop = render(USER, *beside, ANSWER, USER)  # Some show the text only of the first such turn.
    is_shown = (
        all(text["content"] in loop for text in texts) if loop else ANSWER["content"] in with_call
    )
    if shows_calls and not is_shown:
        apart = [m for text in texts for m in (ANSWER | text, called | {"content": ""}, RESULT)]
        text_of_call_in = "own turn" if shows_all(USER, *apart, ANSWER, USER) else "result"

    prompt = render(USER, prompt=True)
    turn = render(USER, ANSWER | {"reasoning_content": "Hm"}).removeprefix(prompt)
    before_reasoning = re.match(r"(\s*)<think>", turn)
    efforts: tuple[str, ...] = ()
    if renderer.reads("reasoning_effort") and not render(USER, reasoning_effort="probe"):
        efforts = tuple(e for e in (*OFF_EFFORTS, *EFFORTS) if render(USER, reasoning_effort=e))
    return TemplateTraits(
        shows_tools=shows_all(USER, tools=True)
        and (system_in == "first" or shows_all(SYSTEM, USER, tools=True)),
        arguments_as=form if shows_calls else None,
        tool_format=_format_of(lambda call_id: render(USER, _calling([CALL], form, call_id))),
        allows_second_call=not shows_calls or SECOND_CALL.arguments["probe_key"] in with_two_calls,
        text_of_call_in=text_of_call_in,
        shows_results=RESULT["content"] in render(USER, called, RESULT),
        system_in=system_in,
        allows_second_system=shows_all(SYSTEM, SECOND_SYSTEM, USER),
        allows_late_system=shows_all(USER, ANSWER, SYSTEM, USER)
        and shows_all(SYSTEM, USER, ANSWER, SECOND_SYSTEM, USER),
        before_reasoning=before_reasoning[1] if before_reasoning else "",
        efforts=efforts,
    )


def _calling(calls: list[Call], form: ArgumentsAs, call_id: str = CALL_ID) -> Json:
    """Return an assistant's message that makes these calls."""
    functions = (
        {"name": name, "arguments": arguments if form == "object" else json.dumps(arguments)}
        for name, arguments in calls
    )
    listed = [{"id": call_id, "type": "function", "function": each} for each in functions]
    return ANSWER | {"tool_calls": listed}


def _format_of(render_call: Callable[[str], str]) -> ToolFormat | None:
    """Return the format that writes a call as the template does: exactly, or else nearly so."""
    for normalize in (str, lambda text: "".join(text.split())):
        for tool_format in TOOL_FORMATS.values():
            text = render_call(tool_format.call_id(CALL.name, 0) or CALL_ID)
            text = SUFFIXED_TAG.sub(r"\1>", text)
            if normalize(tool_format.render([CALL])) in normalize(text):
                return tool_format
    return None
