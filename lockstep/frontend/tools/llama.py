"""Llama 3's tool calls."""

import json

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import NAME, Call, CallWriter, ToolFormat
from lockstep.frontend.tools.objects import read_arguments
from lockstep.frontend.tools.reader import SPACE, Malformed, Match, Parser, Pattern, Reader, exactly
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.signature import Signature

TAG, OPENING = "<|python_tag|>", '{"name": "'
COLON, COMMA = f"{SPACE}:{SPACE}", f"{SPACE},{SPACE}"
CALL_END = Pattern(rf"(?:{SPACE}\}})?(?:{SPACE};)?")


class Llama(ToolFormat):
    """A call is a bare JSON object. Only its first keys tell it from JSON that is an answer."""

    start = Pattern(
        rf'(?:{exactly(TAG)}{SPACE})?\{{{SPACE}(?:"type"{COLON}"function"{COMMA})?'
        rf'"name"{COLON}"({NAME})"{COMMA}"(?:parameters|arguments)"{SPACE}:'
    )
    special_tokens = (TAG,)
    end_tokens = ("<|eot_id|>", "<|eom_id|>")
    markers = (OPENING,)
    optional_token = TAG
    one_call_per_block = True

    def read(self, start: Match, reader: Reader, calls: CallWriter) -> Parser[None]:
        if calls.rules.by_grammar and OPENING not in start[0]:
            raise Malformed  # The grammar took this for text, and did not check its arguments.
        yield from read_arguments(start[1], reader, calls)
        yield from reader.accept(CALL_END)

    def render(self, calls: list[Call]) -> str:
        objects = ({"name": call.name, "parameters": call.arguments} for call in calls)
        return "\n".join(json.dumps(each, ensure_ascii=False) for each in objects)

    def block_rule(self, tools: dict[str, Signature], parallel: bool, rules: Rules) -> str:
        return rules.one_of(
            literal(f'{name}", "parameters": ') + f' {rules.json_object(tool.schema)} "}}"'
            for name, tool in tools.items()
        )
