"""Mistral's tool calls."""

import hashlib
import json
from typing import Literal

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import NAME, Call, CallWriter, ToolFormat
from lockstep.frontend.tools.objects import list_rule, object_rule, read_arguments, read_objects
from lockstep.frontend.tools.reader import SPACE, Match, Parser, Pattern, Reader, exactly
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.signature import Signature

MARKER, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
ID_LENGTH = 9
ID_RULE = f"/[A-Za-z0-9]{{{ID_LENGTH}}}/"
HEAD = Pattern(
    rf"{SPACE}({NAME})(?:{exactly(CALL_ID)}\w{{0,64}})?(?:{exactly(ARGS)}|(?P<next>{SPACE}\{{))"
)


class Mistral(ToolFormat):
    """Parses and allows every form, and writes that of one version of Mistral's tokenizer.

    Up to version 7 the marker precedes a JSON list of calls. From version 11 each call has its own
    marker, then its name, an id, and its arguments. Version 13 drops the id.
    """

    start = Pattern(exactly(MARKER))
    special_tokens = (MARKER, CALL_ID, ARGS)
    markers = (MARKER,)
    one_call_per_block = True

    def __init__(self, version: Literal[7, 11, 13]) -> None:
        self._version = version

    def call_id(self, name: str, number: int) -> str:
        """The templates refuse any id but nine letters and digits."""
        return hashlib.sha256(f"{name}:{number}".encode()).hexdigest()[:ID_LENGTH]

    def read(self, start: Match, reader: Reader, calls: CallWriter) -> Parser[None]:
        if head := (yield from reader.accept(HEAD)):
            yield from read_arguments(head[1], reader, calls, self.start)
        else:
            yield from read_objects(reader, calls)

    def render(self, calls: list[Call]) -> str:
        with_ids = [(call, self.call_id(call.name, number)) for number, call in enumerate(calls)]
        if self._version == 7:
            objects = [call._asdict() | {"id": id_} for call, id_ in with_ids]
            return MARKER + json.dumps(objects, ensure_ascii=False)
        return "".join(
            f"{MARKER}{call.name}{CALL_ID + id_ if self._version == 11 else ''}"
            f"{ARGS}{json.dumps(call.arguments, ensure_ascii=False)}"
            for call, id_ in with_ids
        )

    def block_rule(self, tools: dict[str, Signature], parallel: bool, rules: Rules) -> str:
        item = object_rule(tools, rules, more_keys=f'(", \\"id\\": \\"" {ID_RULE} "\\"")?')
        after_name = f"({rules.token(CALL_ID)} {ID_RULE})? {rules.token(ARGS)}"
        named = (
            f"{literal(name)} {after_name} {rules.json_object(tool.schema)}"
            for name, tool in tools.items()
        )
        return rules.one_of([list_rule(item, parallel), *named])
