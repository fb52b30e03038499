"""gpt-oss's tool calls. The messages around them are the business of the package `harmony`."""

import json

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import NAME, Call, CallWriter, ToolFormat
from lockstep.frontend.tools.json_stream import AT_END, copy_value
from lockstep.frontend.tools.objects import OBJECT, read_arguments
from lockstep.frontend.tools.reader import Malformed, Match, Parser, Pattern, Reader, exactly
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.signature import Signature

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
ASSISTANT = f"{START}assistant"
RECIPIENT, COMMENTARY = rf" to=functions\.(?P<name>{NAME})", exactly(f"{CHANNEL}commentary")
CALL_END = Pattern(exactly(CALL))


def call_header(name: str) -> str:
    """Return the header of a call as the chat template writes it. The model has other ways too."""
    return f"{ASSISTANT} to=functions.{name}{CHANNEL}commentary json{MESSAGE}"


class Harmony(ToolFormat):
    """A call is a message to `functions.name`. It ends the turn, so a turn has only one."""

    start = Pattern(
        f"{exactly(ASSISTANT)}(?:{RECIPIENT}{COMMENTARY}|{COMMENTARY}{RECIPIENT})"
        f"(?: json| ?{exactly(CONSTRAIN)}json)?{exactly(MESSAGE)}"
    )
    special_tokens = (START, CHANNEL, CONSTRAIN, MESSAGE, CALL)
    end_tokens = (CALL, RETURN)
    markers = (START,)

    def read(self, start: Match, reader: Reader, calls: CallWriter) -> Parser[None]:
        name = start["name"]
        if calls.text_key(name):
            yield from read_arguments(name, reader, calls, CALL_END)
        else:
            calls.start(name)
            yield from reader.skip_space()
            if (yield from reader.peek(OBJECT)):
                yield from copy_value(reader, calls.write)
            elif (yield from reader.peek(AT_END)):
                calls.write("{}")
            else:
                raise Malformed
            calls.end()
        yield from reader.accept(CALL_END)

    def render(self, calls: list[Call]) -> str:
        return CALL.join(
            call_header(call.name) + json.dumps(call.arguments, ensure_ascii=False)
            for call in calls
        )

    def block_rule(self, tools: dict[str, Signature], parallel: bool, rules: Rules) -> str:
        channel, constrain, message = map(rules.token, (CHANNEL, CONSTRAIN, MESSAGE))
        commentary = f'{channel} "commentary"'
        content_type = rules.rule(f'(" json" | " "? {constrain} "json")? {message}')
        forms = []
        for name, tool in tools.items():
            recipient = literal(f" to=functions.{name}")
            forms.append(
                f"({recipient} {commentary} | {commentary} {recipient}) {content_type} "
                + rules.json_object(tool.schema)
            )
        return f'"assistant" {rules.one_of(forms)}'
