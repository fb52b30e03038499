"""Kimi K2's tool calls."""

import json

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import NAME, Call
from lockstep.frontend.tools.reader import SPACE, Pattern, exactly
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.sections import JsonSectionFormat
from lockstep.frontend.tools.signature import Signature

OPEN, CLOSE = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
BEGIN, END, SEPARATOR = "<|tool_call_begin|>", "<|tool_call_end|>", "<|tool_call_argument_begin|>"


class Kimi(JsonSectionFormat):
    """A call has no name but its id, `functions.name:N`, where N counts a conversation's calls."""

    special_tokens = (OPEN, CLOSE, BEGIN, END, SEPARATOR)
    end_tokens = ("<|im_end|>",)
    head = Pattern(
        rf"{SPACE}(?:functions\.)?(?P<name>{NAME})(?::[0-9]{{1,9}})?{SPACE}{exactly(SEPARATOR)}"
    )

    def call_id(self, name: str, number: int) -> str:
        return f"functions.{name}:{number}"

    def render(self, calls: list[Call]) -> str:
        parts = (
            f"{BEGIN}{self.call_id(call.name, number)}{SEPARATOR}"
            f"{json.dumps(call.arguments, ensure_ascii=False)}{END}"
            for number, call in enumerate(calls)
        )
        return OPEN + "".join(parts) + CLOSE

    def block_rule(self, tools: dict[str, Signature], parallel: bool, rules: Rules) -> str:
        _, close, begin, end, separator = map(rules.token, self.special_tokens)
        forms = (
            f"{literal(f'functions.{name}:')} /[0-9]{{1,9}}/ {separator} "
            + rules.json_object(tool.schema)
            for name, tool in tools.items()
        )
        return f"({begin} {rules.one_of(forms)} {end}){'+' if parallel else ''} {close}"
