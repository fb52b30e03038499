"""The tool calls of Qwen3-Coder and Qwen3.5."""

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import NAME, Call, CallWriter, ToolFormat
from lockstep.frontend.tools.reader import END, SPACE, Match, Parser, Pattern, Reader
from lockstep.frontend.tools.rules import GAP, Rules
from lockstep.frontend.tools.signature import Signature
from lockstep.frontend.tools.values import ArgumentWriter, arguments_rule, render_value

FUNCTION, HEAD = Pattern(f"{SPACE}<function="), Pattern(f"({NAME})>")
KEY = Pattern(rf"{SPACE}<parameter=([^>]{{0,256}})>\n?")
# A value may itself hold tags, and the model may leave its closing tag out. So a value ends only
# where what follows can be the rest of a call.
VALUE_END = Pattern(
    rf"\n?</parameter>(?P<next>{SPACE}(?:<parameter=|</function>|</tool_call>|{END}))"
    rf"|\n?(?P<next></function>{SPACE}(?:</tool_call>|<function=|{END})|</tool_call>{SPACE}{END}|{END})"
    rf"|\n(?P<next><parameter=[^>]{{0,256}}>\n)"
)
FUNCTION_END = Pattern(f"{SPACE}(?:</function>|(?P<next></tool_call>|{END}))")
BLOCK_END = Pattern(f"{SPACE}</tool_call>")
VALUE_CLOSING, LINE_BREAK = ("\n", "</parameter>"), literal("\n")


class QwenCoder(ToolFormat):
    """Each call is a <function> element around <parameter> elements, with one tag on a line."""

    start = Pattern("<tool_call>|<function=")
    special_tokens = ("<tool_call>", "</tool_call>")
    markers = ("<tool_call>",)
    one_call_per_block = True
    loose_starts = ("<function=",)

    def read(self, start: Match, reader: Reader, calls: CallWriter) -> Parser[None]:
        if start[0] == "<tool_call>":
            yield from reader.expect(FUNCTION)
        name = (yield from reader.expect(HEAD))[1]
        arguments = ArgumentWriter(name, reader, calls, python=True)
        yield from arguments.read_free_text(KEY, FUNCTION_END)
        while key := (yield from reader.accept(KEY)):
            yield from arguments.read_value(key[1], VALUE_END)
        yield from reader.expect(FUNCTION_END)
        arguments.end()
        yield from reader.accept(BLOCK_END)

    def render(self, calls: list[Call]) -> str:
        lines: list[str] = []
        for call in calls:
            lines += "<tool_call>", f"<function={call.name}>"
            for key, value in call.arguments.items():
                lines += f"<parameter={key}>", render_value(value), "</parameter>"
            lines += "</function>", "</tool_call>"
        return "\n".join(lines)

    def block_rule(self, tools: dict[str, Signature], parallel: bool, rules: Rules) -> str:
        def opening(key: str, is_string: bool) -> str:
            return f'"<parameter=" {key} ">\\n"'

        forms = (
            literal(f"<function={name}>\n")
            + f" {arguments_rule(tool, rules, opening, VALUE_CLOSING, LINE_BREAK)}"
            for name, tool in tools.items()
        )
        return f'{GAP} {rules.one_of(forms)} "</function>" {GAP} {rules.token("</tool_call>")}'
