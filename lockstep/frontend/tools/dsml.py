"""The calls of DeepSeek-V3.2 and V4, in DSML: XML-like tags that start with a special token."""

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import NAME, Call, CallWriter, ToolFormat
from lockstep.frontend.tools.reader import SPACE, Match, Parser, Pattern, Reader
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.signature import Signature
from lockstep.frontend.tools.values import ArgumentWriter, arguments_rule, render_value

MARK = "\uff5cDSML\uff5c"
BLOCK_TAG = f"{MARK}(?:tool|function)_calls>"
INVOKE_TAG = f'<{MARK}invoke name="({NAME})">'
INVOKE = Pattern(SPACE + INVOKE_TAG)
PARAMETER = Pattern(rf'{SPACE}<{MARK}parameter name="([^"]{{0,256}})"(?: string="(true|false)")?>')
VALUE_END = Pattern(f"</{MARK}parameter>")
INVOKE_END, BLOCK_END = Pattern(f"{SPACE}</{MARK}invoke>"), Pattern(f"{SPACE}</{BLOCK_TAG}")


class Dsml(ToolFormat):
    """Each parameter has a `string` attribute, which says whether it is bare text or JSON."""

    start = Pattern(rf"\n{{0,2}}(?:<{BLOCK_TAG}|{INVOKE_TAG})")
    special_tokens = (MARK,)
    markers = (MARK,)
    before_marker = "<"

    def __init__(self, block_name: str) -> None:
        """The two models differ only in the name of the element around the calls."""
        self._block_name = block_name

    def read(self, start: Match, reader: Reader, calls: CallWriter) -> Parser[None]:
        invoke: Match | None = start if start[1] else (yield from reader.expect(INVOKE))
        while invoke:
            arguments = ArgumentWriter(invoke[1], reader, calls)
            yield from arguments.read_free_text(PARAMETER, INVOKE_END)
            while parameter := (yield from reader.accept(PARAMETER)):
                is_string = parameter[2] == "true" if parameter[2] else None
                yield from arguments.read_value(parameter[1], VALUE_END, is_string)
            yield from reader.expect(INVOKE_END)
            arguments.end()
            invoke = yield from reader.accept(INVOKE)
        yield from reader.accept(BLOCK_END)

    def render(self, calls: list[Call]) -> str:
        lines = [f"<{MARK}{self._block_name}>"]
        for call in calls:
            parameters = "\n".join(
                f'<{MARK}parameter name="{key}{_after_key(isinstance(value, str))}'
                f"{render_value(value)}</{MARK}parameter>"
                for key, value in call.arguments.items()
            )
            lines += f'<{MARK}invoke name="{call.name}">', parameters, f"</{MARK}invoke>"
        return "\n".join([*lines, f"</{MARK}{self._block_name}>"])

    def block_rule(self, tools: dict[str, Signature], parallel: bool, rules: Rules) -> str:
        # Every line begins with "<". Each rule consumes the "<" of the following line, so that the
        # lexer never has to choose between two lexemes that start alike.
        mark = rules.token(MARK)

        def opening(key: str, is_string: bool) -> str:
            return f'{mark} "parameter name=\\"" {key} {literal(_after_key(is_string))}'

        forms = (
            literal(f'invoke name="{name}">\n')
            + ' "\\n"? "<" '
            + arguments_rule(tool, rules, opening, ("</", MARK), '"parameter>\\n<"')
            for name, tool in tools.items()
        )
        call = f'({mark} {rules.one_of(forms)} "/" {mark} "invoke>\\n<")'
        name = self._block_name
        return f'"{name}>\\n<" {call}{"+" if parallel else ""} "/" {mark} "{name}>"'


def _after_key(is_string: bool) -> str:
    return f'" string="{str(is_string).lower()}">'
