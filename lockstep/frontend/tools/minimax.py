"""MiniMax-M2's tool calls."""

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import NAME, Call, CallWriter, ToolFormat
from lockstep.frontend.tools.reader import END, SPACE, Match, Parser, Pattern, Reader
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.signature import Signature
from lockstep.frontend.tools.values import ArgumentWriter, arguments_rule, render_value

OPEN, CLOSE = "<minimax:tool_call>", "</minimax:tool_call>"
INVOKE_TAG = f"""<invoke name=["']?({NAME})["']?>"""
INVOKE = Pattern(SPACE + INVOKE_TAG)
PARAMETER = Pattern(f'{SPACE}<parameter name=(?:"(?P<key>[^"]{{0,256}})"|\'?(?P<key>{NAME})\'?)>')
# A value may itself hold its closing tag, so what follows the tag decides.
VALUE_END = Pattern(f"</parameter>(?P<next>{SPACE}(?:<parameter name=|</invoke>|{CLOSE}|{END}))")
INVOKE_END = Pattern(f"{SPACE}(?:</invoke>|(?P<next>{CLOSE}|{END}))")
BLOCK_END = Pattern(SPACE + CLOSE)
VALUE_CLOSING, LINE_BREAK = ("", "</parameter>"), literal("\n")


class MiniMax(ToolFormat):
    """A block has an <invoke> element for each call, with a <parameter> for each argument."""

    start = Pattern(rf"\n?(?:{OPEN}|{INVOKE_TAG})")
    special_tokens = (OPEN, CLOSE)
    markers = (OPEN,)
    loose_starts = ("<invoke name=",)

    def read(self, start: Match, reader: Reader, calls: CallWriter) -> Parser[None]:
        invoke: Match | None = start if start[1] else (yield from reader.expect(INVOKE))
        while invoke:
            arguments = ArgumentWriter(invoke[1], reader, calls)
            yield from arguments.read_free_text(PARAMETER, INVOKE_END)
            while parameter := (yield from reader.accept(PARAMETER)):
                yield from arguments.read_value(parameter["key"], VALUE_END)
            yield from reader.expect(INVOKE_END)
            arguments.end()
            invoke = yield from reader.accept(INVOKE)
        yield from reader.accept(BLOCK_END)

    def render(self, calls: list[Call]) -> str:
        lines = [OPEN]
        for call in calls:
            lines.append(f'<invoke name="{call.name}">')
            for key, value in call.arguments.items():
                lines.append(f'<parameter name="{key}">{render_value(value)}</parameter>')
            lines.append("</invoke>")
        return "\n".join([*lines, CLOSE])

    def block_rule(self, tools: dict[str, Signature], parallel: bool, rules: Rules) -> str:
        def opening(key: str, is_string: bool) -> str:
            return f'"<parameter name=\\"" {key} "\\">"'

        forms = (
            literal(f'<invoke name="{name}">\n')
            + f" {arguments_rule(tool, rules, opening, VALUE_CLOSING, LINE_BREAK)}"
            for name, tool in tools.items()
        )
        call = f'({rules.one_of(forms)} "</invoke>\\n")'
        return f"{LINE_BREAK} {call}{'+' if parallel else ''} {rules.token(CLOSE)}"
