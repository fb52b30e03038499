"""The interface of a tool-call format."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from lockstep.frontend.protocol.events import CallArguments, CallEnd, CallStart, Event
from lockstep.frontend.tools.reader import Malformed, Match, Parser, Pattern, Reader
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.signature import ArgumentTypes, Signature

NAME = r"[A-Za-z0-9_.-]{1,128}"


class Call(NamedTuple):
    """A tool call, with its arguments decoded."""

    name: str
    arguments: dict[str, Any]


class CallRules(NamedTuple):
    """What one request may call."""

    tools: dict[str, ArgumentTypes]
    parallel: bool = True
    by_grammar: bool = False  # Whether the calls were generated under the format's grammar.
    only_at_start: bool = False  # An answer that does not begin with a call has none.


class CallWriter:
    """Takes the calls that a format reads, and turns them into events."""

    def __init__(self, rules: CallRules, reader: Reader, emit: Callable[[Event], None]) -> None:
        self.rules = rules
        self.is_open = False
        self.count = 0
        self._reader = reader
        self._emit = emit

    def text_key(self, name: str) -> str | None:
        """Return the key for a tool's free text, or None if it is not a tool that takes any."""
        return self.rules.tools[name].text_key if name in self.rules.tools else None

    def start(self, name: str) -> ArgumentTypes:
        """Begin a call. From here on its text can no longer go back into the answer."""
        if name not in self.rules.tools:
            raise Malformed
        self._reader.take_recorded()
        self.is_open = True
        self.count += 1
        self._send(CallStart(name))
        return self.rules.tools[name]

    def write(self, text: str) -> None:
        self._send(CallArguments(text))

    def end(self, complete: bool = True) -> None:
        self._send(CallEnd(complete))
        self.is_open = False
        self._reader.record()

    def _send(self, event: Event) -> None:
        if self.rules.parallel or self.count == 1:
            self._emit(event)


class ToolFormat(ABC):
    """How one model family writes tool calls, in blocks that each begin with a marker."""

    start: Pattern  # Matches the start of a block.
    # The tokenizer may have these as special tokens. Their text is kept even so, for `read`.
    special_tokens: tuple[str, ...]
    # These end the turn of a model that has this format, although its config may not say so.
    end_tokens: tuple[str, ...] = ()

    # For grammars. A block is `before_marker`, one of `markers`, and then `block_rule`.
    markers: tuple[str, ...]
    before_marker = ""
    optional_token: str | None = None  # The model may write this token before a block.
    one_call_per_block = False
    # `start` also matches these, where a model has left the marker out. A grammar forbids them.
    loose_starts: tuple[str, ...] = ()

    def with_suffix(self, suffix: str) -> "ToolFormat":
        """Return the format for a tokenizer whose tags' names end in `suffix`, if they can."""
        return self

    def call_id(self, name: str, number: int) -> str | None:
        """Return the id by which the model knows a conversation's call, if its form matters."""
        return None

    @abstractmethod
    def read(self, start: Match, reader: Reader, calls: CallWriter) -> Parser[None]:
        """Read the rest of a block, after `start` has matched. Raises Malformed."""

    @abstractmethod
    def render(self, calls: list[Call]) -> str:
        """Write calls as the model would."""

    @abstractmethod
    def block_rule(self, tools: dict[str, Signature], parallel: bool, rules: Rules) -> str:
        """Return the Lark expression for what follows a block's marker."""
