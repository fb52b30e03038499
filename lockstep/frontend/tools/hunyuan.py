"""Hunyuan's tool calls."""

import re
from typing import Literal

from lockstep.frontend.tools.base import Call, CallWriter, ToolFormat
from lockstep.frontend.tools.glm import GAP, TaggedCall
from lockstep.frontend.tools.reader import Parser, Reader
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.sections import SectionFormat
from lockstep.frontend.tools.signature import Signature

# A checkpoint may end the names of all its tags in a suffix of its own, as in <think:opensource>.
SUFFIXED_TAG = re.compile(r"(</?(?:think|tool_calls?|tool_sep|arg_key|arg_value))(:[^\s>]+)>")


class Hunyuan(SectionFormat):
    """Calls like GLM's, inside <tool_calls>. Hy3 has line breaks, and <tool_sep> after a name."""

    def __init__(self, version: Literal[3, 4], suffix: str = "") -> None:
        self._version, self._separator = version, "\n" * (version == 3)
        self._open, self._close = f"<tool_calls{suffix}>", f"</tool_calls{suffix}>"
        after_name = [f"<tool_sep{suffix}>"] * (version == 3)
        self._call = TaggedCall(self._separator, suffix, *after_name)
        self.special_tokens = (self._open, self._close, *self._call.tags, *after_name)
        super().__init__()

    def with_suffix(self, suffix: str) -> ToolFormat:
        return Hunyuan(self._version, suffix) if suffix else self

    def _read_call(self, reader: Reader, calls: CallWriter) -> Parser[None]:
        yield from self._call.read(reader, calls)

    def render(self, calls: list[Call]) -> str:
        return self._separator.join([self._open, self._call.render(calls), self._close])

    def block_rule(self, tools: dict[str, Signature], parallel: bool, rules: Rules) -> str:
        call = f"({rules.token(self._call.tags[0])} {self._call.rule(tools, rules)} {GAP})"
        return f"{GAP} {call}{'+' if parallel else ''} {rules.token(self._close)}"
