"""Finds the parts of a conversation that a chat template leaves out of the prompt.

A template trims, splits and escapes what it shows, so the prompt cannot be searched for a part's
own text. Instead the conversation is rendered once more, with a tag at the end of every part.
"""

import re
import secrets

from msgspec.structs import replace

from lockstep.frontend.protocol.request import Conversation, Message

TAG = secrets.token_hex(8)
FOUND_TAG = re.compile(rf"{TAG}([0-9]+)x")


class TaggedParts:
    def __init__(self, conversation: Conversation) -> None:
        self._parts: list[str] = []  # How an error names each.
        messages = [self._message(*each) for each in enumerate(conversation.messages, 1)]
        tools = [
            replace(tool, name=self._tag(tool.name, f"the tool `{tool.name}`"))
            for tool in conversation.tools
        ]
        self.conversation = replace(conversation, messages=messages, tools=tools)

    def missing_from(self, prompt: str) -> str | None:
        """Name the first part that a prompt, rendered from `conversation`, lacks."""
        found = set(map(int, FOUND_TAG.findall(prompt)))
        return next((part for number, part in enumerate(self._parts) if number not in found), None)

    def _message(self, number: int, message: Message) -> Message:
        """Its reasoning has no tag, since models are trained to see only the latest."""
        where = f"message {number}, of the role `{message.role}`"
        calls = [
            replace(call, name=self._tag(call.name, f"a call in {where}"))
            for call in message.tool_calls
        ]
        content = message.content.strip() and self._tag(message.content, f"the text of {where}")
        return replace(message, content=content or message.content, tool_calls=calls)

    def _tag(self, text: str, part: str) -> str:
        self._parts.append(part)
        return f"{text}{TAG}{len(self._parts) - 1}x"
