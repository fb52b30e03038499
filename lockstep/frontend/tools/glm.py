"""GLM's tool calls."""

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import NAME, Call, CallWriter, ToolFormat
from lockstep.frontend.tools.reader import END, SPACE, Match, Parser, Pattern, Reader
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.signature import Signature
from lockstep.frontend.tools.values import ArgumentWriter, arguments_rule, render_value

NEXT_PART = f"(?P<next>{SPACE}(?:<arg_key>|</tool_call>|{END}))"
HEAD, ANY_HEAD = Pattern(f"{SPACE}({NAME}){NEXT_PART}"), Pattern(f"{SPACE}({NAME})")
KEY = Pattern(f"{SPACE}<arg_key>([^<]{{0,256}})</arg_key>{SPACE}<arg_value>")
# A value may itself hold its closing tag, so what follows the tag decides.
VALUE_END = Pattern(f"</arg_value>{NEXT_PART}")
CALL_END = Pattern(f"{SPACE}(?:</tool_call>|(?P<next>{END}))")
VALUE_CLOSING = "", "</arg_value>"


class Glm(ToolFormat):
    """Each call is the tool's name, followed by <arg_key> and <arg_value> elements.

    It parses both forms. GLM-4.5 puts a line break after each part, and GLM-4.7 does not.
    """

    start = Pattern("<tool_call>")
    special_tokens = (
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    )
    markers = ("<tool_call>",)
    one_call_per_block = True

    def __init__(self, separator: str) -> None:
        self._separator = separator

    def read(self, start: Match, reader: Reader, calls: CallWriter) -> Parser[None]:
        named = yield from reader.peek(ANY_HEAD)
        head = ANY_HEAD if named and calls.text_key(named[1]) else HEAD
        arguments = ArgumentWriter((yield from reader.expect(head))[1], reader, calls)
        yield from arguments.read_free_text(KEY, CALL_END)
        while key := (yield from reader.accept(KEY)):
            yield from arguments.read_value(key[1], VALUE_END)
        yield from reader.expect(CALL_END)
        arguments.end()

    def render(self, calls: list[Call]) -> str:
        parts = []
        for call in calls:
            parts.append(f"<tool_call>{call.name}")
            for key, value in call.arguments.items():
                parts += (
                    f"<arg_key>{key}</arg_key>",
                    f"<arg_value>{render_value(value)}</arg_value>",
                )
            parts.append("</tool_call>")
        return self._separator.join(parts)

    def block_rule(self, tools: dict[str, Signature], parallel: bool, rules: Rules) -> str:
        _, end, key_begin, key_end, value_begin, _ = map(rules.token, self.special_tokens)
        # Either form is allowed, since a command line may name the one for the other's model.
        gap = '"\\n"?'

        def opening(key: str, is_string: bool) -> str:
            return f"{key_begin} {key} {key_end} {gap} {value_begin}"

        forms = (
            f"{literal(name)} {gap} {arguments_rule(tool, rules, opening, VALUE_CLOSING, gap)}"
            for name, tool in tools.items()
        )
        return f"{rules.one_of(forms)} {end}"
