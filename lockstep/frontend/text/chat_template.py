"""Renders a conversation as a prompt, in the form that the model's template can take."""

import json

import msgspec

from lockstep.frontend.errors import ApiError
from lockstep.frontend.http.body import MAX_PARTS
from lockstep.frontend.protocol.options import Json
from lockstep.frontend.protocol.request import Conversation, Message, Thinking, Tool
from lockstep.frontend.text import history
from lockstep.frontend.text.renderers import Renderer
from lockstep.frontend.text.template_traits import TemplateTraits
from lockstep.frontend.tools.base import Call, ToolFormat
from lockstep.frontend.tools.json_stream import decode_arguments

EXAMPLE_CALL = Call("TOOL_NAME", {"PARAMETER": "VALUE"})


class ChatTemplate:
    def __init__(
        self, renderer: Renderer, traits: TemplateTraits, tool_format: ToolFormat, variables: Json
    ) -> None:
        """`variables` are the defaults for a request's `chat_template_kwargs`."""
        self.reads_effort = renderer.reads("reasoning_effort")
        self._renderer = renderer
        self._traits = traits
        self._tool_format = tool_format
        self._variables = variables
        if reserved := renderer.reserved_names & variables.keys():
            raise ValueError(f"--default-chat-template-kwargs cannot set `{min(reserved)}`")

    def render(self, conversation: Conversation) -> str:
        given = conversation.template_variables
        if reserved := self._renderer.reserved_names & given.keys():
            message = f"`{min(reserved)}` cannot be set through chat_template_kwargs."
            raise ApiError(message, param="chat_template_kwargs")
        _check_arguments(conversation.messages)
        messages = self._merge_system(self._arrange_calls(conversation.messages))
        tools = conversation.tools
        if tools and not self._traits.shows_tools:
            messages, tools = history.with_system_text(messages, self._describe(tools)), []
        if place := self._traits.system_in:
            messages = history.system_in_user_message(messages, last=place == "last")
        continues = conversation.continue_final_message
        try:
            return self._renderer.render(
                [self._template_message(message) for message in messages],
                [{"type": "function", "function": msgspec.to_builtins(tool)} for tool in tools],
                self._variables | _thinking_variables(conversation.thinking) | given,
                conversation.add_generation_prompt and not continues,
                continues,
            )
        except Exception as error:  # A template can raise any of Python's exceptions.
            message = f"The model's chat template refused the messages: {error}"
            raise ApiError(message, param="messages") from None

    def _arrange_calls(self, messages: list[Message]) -> list[Message]:
        messages = history.results_in_call_order(messages)
        messages = history.with_call_ids(messages, self._tool_format.call_id)
        if not self._traits.allows_second_call:
            messages = history.one_call_at_a_time(messages)
        return messages if self._traits.shows_results else history.results_as_user(messages)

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

    def _describe(self, tools: list[Tool]) -> str:
        """Explain the tools to a model whose template does not."""
        sections = [
            f"### {tool.name}\nDescription: {tool.description or ''}\n\n"
            f"Parameters: {json.dumps(tool.parameters or {}, ensure_ascii=False)}"
            for tool in tools
        ]
        usage = f"Write a call in exactly this form:\n{self._tool_format.render([EXAMPLE_CALL])}"
        return "\n\n".join(["## Tools\nYou can call these tools:", *sections, usage])

    def _template_message(self, message: Message) -> Json:
        """Convert a message to the dictionary that chat templates expect."""
        fields: Json = {
            "role": message.role,
            "content": message.content,
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            "reasoning_content": message.reasoning,
        }
        calls = [Call(call.name, decode_arguments(call.arguments)) for call in message.tool_calls]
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


def _check_arguments(messages: list[Message]) -> None:
    """Calls' arguments are JSON inside strings, where the limits on a body did not see them."""
    texts = (call.arguments for message in messages for call in message.tool_calls)
    if sum(text.count("[") + text.count("{") for text in texts) > MAX_PARTS:
        raise ApiError(f"The earlier calls' arguments have more than {MAX_PARTS} brackets.", 413)


def _thinking_variables(thinking: Thinking) -> Json:
    """Templates call their switch `enable_thinking` or `thinking`."""
    if thinking.enabled is None:
        return {}
    switches: Json = dict.fromkeys(("enable_thinking", "thinking"), thinking.enabled)
    has_effort = thinking.enabled and thinking.effort
    return switches | {"reasoning_effort": thinking.effort} if has_effort else switches
