"""GLM's tool calls, and the tags that Hunyuan's share with them."""

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import NAME, Call, CallWriter, ToolFormat
from lockstep.frontend.tools.reader import END, SPACE, Match, Parser, Pattern, Reader, exactly
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.signature import Signature
from lockstep.frontend.tools.values import ArgumentWriter, arguments_rule, render_value

# Either form is allowed, since a command line may name the one for the other's model.
GAP = '"\\n"?'


class TaggedCall:
    """One call: the tool's name, followed by <arg_key> and <arg_value> elements.

    `separator` follows each part, `suffix` ends each tag's name, and `after_name` is a token.
    """

    def __init__(self, separator: str, suffix: str = "", after_name: str = "") -> None:
        self._separator, self._after_name = separator, after_name
        names = "tool_call", "arg_key", "arg_value"
        self.tags = tuple(f"<{slash}{name}{suffix}>" for name in names for slash in ("", "/"))
        _, end, key, key_end, value, value_end = map(exactly, self.tags)
        next_part = f"(?P<next>{SPACE}(?:{key}|{end}|{END}))"
        name = f"{SPACE}({NAME})(?:{exactly(after_name)})?"
        self._head, self._any_head = Pattern(name + next_part), Pattern(name)
        self._key = Pattern(f"{SPACE}{key}([^<]{{0,256}}){key_end}{SPACE}{value}")
        # A value may itself hold its closing tag, so what follows the tag decides.
        self._value_end = Pattern(value_end + next_part)
        self._end = Pattern(f"{SPACE}(?:{end}|(?P<next>{END}))")

    def read(self, reader: Reader, calls: CallWriter) -> Parser[None]:
        """Read what follows the call's first tag."""
        named = yield from reader.peek(self._any_head)
        head = self._any_head if named and calls.text_key(named[1]) else self._head
        arguments = ArgumentWriter((yield from reader.expect(head))[1], reader, calls)
        yield from arguments.read_free_text(self._key, self._end)
        while key := (yield from reader.accept(self._key)):
            yield from arguments.read_value(key[1], self._value_end)
        yield from reader.expect(self._end)
        arguments.end()

    def render(self, calls: list[Call]) -> str:
        begin, end, key_begin, key_end, value_begin, value_end = self.tags
        parts = []
        for call in calls:
            parts.append(begin + call.name + self._after_name)
            for key, value in call.arguments.items():
                parts += key_begin + key + key_end, value_begin + render_value(value) + value_end
            parts.append(end)
        return self._separator.join(parts)

    def rule(self, tools: dict[str, Signature], rules: Rules) -> str:
        """Return the Lark expression for what follows the call's first tag."""
        _, end, key_begin, key_end, value_begin, _ = map(rules.token, self.tags)
        after_name = f"{rules.token(self._after_name)} {GAP}" if self._after_name else GAP

        def opening(key: str, is_string: bool) -> str:
            return f"{key_begin} {key} {key_end} {GAP} {value_begin}"

        closing = "", self.tags[-1]
        forms = (
            f"{literal(name)} {after_name} {arguments_rule(tool, rules, opening, closing, GAP)}"
            for name, tool in tools.items()
        )
        return f"{rules.one_of(forms)} {end}"


class Glm(ToolFormat):
    """It parses both forms. GLM-4.5 puts a line break after each part, and GLM-4.7 does not."""

    start = Pattern("<tool_call>")
    markers = ("<tool_call>",)
    one_call_per_block = True

    def __init__(self, separator: str) -> None:
        self._call = TaggedCall(separator)
        self.special_tokens = self._call.tags

    def read(self, start: Match, reader: Reader, calls: CallWriter) -> Parser[None]:
        yield from self._call.read(reader, calls)

    def render(self, calls: list[Call]) -> str:
        return self._call.render(calls)

    def block_rule(self, tools: dict[str, Signature], parallel: bool, rules: Rules) -> str:
        return self._call.rule(tools, rules)
