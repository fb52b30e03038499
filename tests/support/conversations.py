"""Seeded conversations whose every part has a word of its own, among text that spells tokens."""

import json
from itertools import count

from lockstep.frontend.protocol.request import Conversation, Message, Tool, ToolCall

ORDINARY = ["the pear", "\n\n", " ", "1. Mix", "é", "世界", "<b>", "a[0]", "<|", "|>", '"', "\\"]


class Conversations:
    """One seed gives one structure and the same words, whether or not `tokens` are among them."""

    def __init__(self, rng, tokens=()):
        self.words = []  # One from each part that must reach the prompt.
        self._rng, self._tokens, self._numbers = rng, tokens, count()

    def make(self):
        rng = self._rng
        tools = [self._tool() for _ in range(rng.choice([0, 0, 1, 3]))]
        messages = [Message("system", self._text()) for _ in range(rng.choice([0, 1, 1, 2]))]
        for turns_left in reversed(range(rng.randint(1, 3))):
            messages.append(Message("user", self._text()))
            for _ in range(rng.randrange(3) if tools else 0):
                messages += self._calls(tools)
            if turns_left:
                messages.append(Message("assistant", self._text(has_tokens=False)))
                if rng.random() < 0.3:
                    messages.append(Message("system", self._text()))
        return Conversation(messages, tools)

    def _tool(self):
        properties = {"key": {"type": "string", "description": self._text()}}
        return Tool(self._word(), self._text(), {"type": "object", "properties": properties})

    def _calls(self, tools):
        rng = self._rng
        calls = [
            ToolCall(f"call{next(self._numbers):05}", tool.name, json.dumps({"key": self._text()}))
            for tool in rng.choices(tools, k=rng.randint(1, 2))
        ]
        text = self._text(has_tokens=False) if rng.random() < 0.5 else ""
        results = [Message("tool", self._text(), tool_call_id=call.id) for call in calls]
        return [Message("assistant", text, tool_calls=calls), *results]

    def _word(self):
        self.words.append(f"word{next(self._numbers)}x")
        return self.words[-1]

    def _text(self, has_tokens=True):
        """A token may be whole, or cut so that a neighbour or a template's edit completes it."""
        rng, sides = self._rng, []
        for _ in range(2):
            place, form = rng.random(), rng.randrange(5)
            token = self._tokens[int(place * len(self._tokens))] if self._tokens else ""
            forms = [token, token[:3], token[3:], f"{token[:2]}/no_think{token[2:]}", token * 2]
            sides.append(forms[form] if token and has_tokens else "")
        before, after = ("".join(rng.choices(ORDINARY, k=3)) for _ in range(2))
        return f"{sides[0]}{before}{self._word()}{after}{sides[1]}"
