"""Renders a conversation as a prompt, in the form that the model's template can take."""

import json
import re

from lockstep.frontend.errors import ApiError
from lockstep.frontend.http.body import MAX_PARTS
from lockstep.frontend.protocol.options import Json
from lockstep.frontend.protocol.request import Conversation, Message, Thinking, ToolCall
from lockstep.frontend.text import history
from lockstep.frontend.text.control_tokens import ControlTokens, Marker, unmarked
from lockstep.frontend.text.renderers import Renderer
from lockstep.frontend.text.tagged_parts import TaggedParts
from lockstep.frontend.text.template_traits import EFFORTS, OFF_EFFORTS, TemplateTraits
from lockstep.frontend.tools.base import Call, ToolFormat
from lockstep.frontend.tools.json_stream import decode_arguments

# An object that is empty, or was cut off before its first value had ended.
NO_KEY = re.compile(r'\{\s*(\}|"|$)')
EXAMPLE_CALL = Call("TOOL_NAME", {"PARAMETER": "VALUE"})


class ChatTemplate:
    """Every part of a conversation reaches the prompt, and as text, or the request is refused."""

    def __init__(
        self,
        renderer: Renderer,
        traits: TemplateTraits,
        tool_format: ToolFormat,
        variables: Json,
        control_tokens: ControlTokens,
        own_markers: tuple[str, ...],
    ) -> None:
        """`variables` are the defaults for a request's `chat_template_kwargs`.

        `own_markers` are the tokens that the model writes inside an answer, and so the only ones
        that an assistant's message can hold.
        """
        self.reads_effort = renderer.reads("reasoning_effort")
        self._renderer = renderer
        self._traits = traits
        self._tool_format = tool_format
        self._variables = variables
        self._controls = control_tokens
        self._own_markers = own_markers
        if reserved := renderer.reserved_names & variables.keys():
            raise ValueError(f"--default-chat-template-kwargs cannot set `{min(reserved)}`")

    def render(self, conversation: Conversation) -> str:
        """Return the prompt, with the marks of `control_tokens`."""
        given, controls = conversation.template_variables, self._controls
        if reserved := self._renderer.reserved_names & given.keys():
            message = f"`{min(reserved)}` cannot be set through chat_template_kwargs."
            raise ApiError(message, param="chat_template_kwargs")
        if given.get("documents") and not self._renderer.reads("documents"):
            message = "The model's chat template does not show `documents`. Put them in a message."
            raise ApiError(message, param="documents")
        _check_arguments(conversation.messages)
        prompt = self._render(conversation, Marker(controls.whole))
        # In this trial no text of the client's can be even the start of a token.
        tagged = TaggedParts(conversation)
        trial = self._render(tagged.conversation, Marker(controls.possible, "\u2060"))
        if part := tagged.missing_from(trial):
            message = f"The model's chat template has no place for {part}, so it would be lost."
            raise ApiError(message, param="messages")
        if controls.count(prompt) > controls.count(trial):
            return self._render(conversation, Marker(controls.possible))
        return prompt

    def _render(self, conversation: Conversation, marker: Marker) -> str:
        messages = [self._marked(message, marker) for message in conversation.messages]
        messages = self._merge_system(self._arrange_calls(messages))
        functions = [marker.json(tool.function) for tool in conversation.tools]
        if functions and not self._traits.shows_tools:
            messages, functions = history.with_system_text(messages, self._describe(functions)), []
        if place := self._traits.system_in:
            messages = history.system_in_user_message(messages, last=place == "last")
        template_messages = [self._template_message(message, marker) for message in messages]
        given = marker.json(conversation.template_variables)
        continues = conversation.continue_final_message
        try:
            return self._renderer.render(
                template_messages,
                [{"type": "function", "function": function} for function in functions],
                self._variables | self._thinking_variables(conversation.thinking) | given,
                conversation.add_generation_prompt and not continues,
                continues,
            )
        except Exception as error:  # A template can raise any of Python's exceptions.
            message = f"The model's chat template refused the messages: {unmarked(str(error))}"
            raise ApiError(message, param="messages") from None

    def _thinking_variables(self, thinking: Thinking) -> Json:
        """Templates call their switch `enable_thinking` or `thinking`, or make it an effort."""
        if thinking.enabled is None:
            return {}
        switches: Json = dict.fromkeys(("enable_thinking", "thinking"), thinking.enabled)
        effort: str | None = thinking.effort
        off = next((each for each in self._traits.efforts if each in OFF_EFFORTS), None)
        if not thinking.enabled:
            effort = off
        elif off and not effort and self._variables.get("reasoning_effort", off) == off:
            effort = "high"
        if effort in EFFORTS and (taken := [e for e in self._traits.efforts if e in EFFORTS]):
            wanted = EFFORTS.index(effort)
            effort = min(reversed(taken), key=lambda each: abs(EFFORTS.index(each) - wanted))
        return switches | {"reasoning_effort": effort} if effort else switches

    def _marked(self, message: Message, marker: Marker) -> Message:
        """The calls' arguments are marked later, once their JSON's escapes have been decoded."""
        allowed = self._own_markers if message.role == "assistant" else ()
        return Message(
            message.role,
            marker.text(message.content, allowed),
            marker.json(message.reasoning),
            [
                ToolCall(marker.text(call.id), marker.text(call.name), call.arguments)
                for call in message.tool_calls
            ],
            marker.json(message.tool_call_id),
            marker.json(message.name),
        )

    def _arrange_calls(self, messages: list[Message]) -> list[Message]:
        traits = self._traits
        messages = history.results_in_call_order(messages)
        messages = history.with_call_ids(messages, self._tool_format.call_id)
        if not traits.allows_second_call:
            messages = history.one_call_at_a_time(messages)
        if traits.text_of_call_in == "own turn":
            messages = history.text_in_own_turn(messages)
        elif traits.text_of_call_in == "result":
            messages = history.text_in_result(messages)
        return messages if traits.shows_results else history.results_as_user(messages)

    def _merge_system(self, messages: list[Message]) -> list[Message]:
        """Join the system messages that the template would refuse or drop to the first one."""
        traits, merged, kept = self._traits, list[str](), list[Message]()
        is_late = False
        for message in messages:
            is_late = is_late or message.role != "system"
            allowed = traits.allows_late_system if is_late else traits.allows_second_system
            if message.role != "system" or allowed or not kept:
                kept.append(message)
            else:
                merged.append(message.content)
        return history.with_system_text(kept, "\n\n".join(merged)) if merged else kept

    def _describe(self, functions: list[Json]) -> str:
        """Explain the tools to a model whose template does not."""
        sections = [
            f"### {tool['name']}\nDescription: {tool.get('description', '')}\n\n"
            f"Parameters: {json.dumps(tool.get('parameters', {}), ensure_ascii=False)}"
            for tool in functions
        ]
        usage = f"Write a call in exactly this form:\n{self._tool_format.render([EXAMPLE_CALL])}"
        return "\n\n".join(["## Tools\nYou can call these tools:", *sections, usage])

    def _template_message(self, message: Message, marker: Marker) -> Json:
        """Convert a message to the dictionary that chat templates expect."""
        fields: Json = {
            "role": message.role,
            "content": message.content,
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            "reasoning_content": message.reasoning,
        }
        calls = [Call(call.name, marker.json(_arguments(call))) for call in message.tool_calls]
        if calls and self._traits.arguments_as is None:
            fields["content"] += self._tool_format.render(calls)
        elif calls:
            fields["tool_calls"] = [
                {"id": original.id, "type": "function", "function": self._template_call(call)}
                for original, call in zip(message.tool_calls, calls, strict=True)
            ]
        return {key: value for key, value in fields.items() if value is not None}

    def _template_call(self, call: Call) -> Json:
        if self._traits.arguments_as == "text":
            return {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        return call._asdict()


def _arguments(call: ToolCall) -> Json:
    """Templates take only an object, so any other text becomes the value of one."""
    text = call.arguments.strip()
    if (arguments := decode_arguments(text)) or text in ("", "null") or NO_KEY.match(text):
        return arguments
    return {"arguments": call.arguments}


def _check_arguments(messages: list[Message]) -> None:
    """Calls' arguments are JSON inside strings, where the limits on a body did not see them."""
    texts = (call.arguments for message in messages for call in message.tool_calls)
    if sum(text.count("[") + text.count("{") for text in texts) > MAX_PARTS:
        raise ApiError(f"The earlier calls' arguments have more than {MAX_PARTS} brackets.", 413)
