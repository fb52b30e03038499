"""Separates an answer's tool calls from its text, however that text is split into pieces."""

from lockstep.frontend.protocol.events import CallEnd, Event, Text, append_event
from lockstep.frontend.tools.base import CallRules, CallWriter, ToolFormat
from lockstep.frontend.tools.reader import NEVER, Malformed, Parser, Pattern, Reader

NOTHING = Pattern(NEVER)


class ToolCallParser:
    """Parses one choice's answer. A call starts as soon as it names a tool that may be called.

    Whatever fails before that point stays text. White space that only sets a call off is dropped.
    """

    def __init__(self, tool_format: ToolFormat, rules: CallRules) -> None:
        self._format = tool_format
        self._events: list[Event] = []
        self._reader = Reader()
        self._calls = CallWriter(rules, self._reader, self._add_call_event)
        # The white space since the start or the last call. None once other text has followed it.
        self._space: str | None = ""
        self._parser = self._parse()

    @property
    def in_call(self) -> bool:
        return self._calls.is_open

    def push(self, text: str) -> list[Event]:
        self._reader.feed(text)
        return self._advance()

    def finish(self, cut_off: bool) -> list[Event]:
        """Return the last events. `cut_off` says that the model had not ended the answer itself."""
        self._reader.end(cut_off)
        events = self._advance()
        return events if self._calls.count or not self._space else [Text(self._space)]

    def _advance(self) -> list[Event]:
        next(self._parser, None)
        events, self._events = self._events, []
        return events

    def _parse(self) -> Parser[None]:
        reader, calls = self._reader, self._calls
        while start := (yield from reader.scan(self._format.start, self._add_text)):
            if calls.rules.only_at_start and self._space is None:
                self._add_text(start[0])
                yield from reader.scan(NOTHING, self._add_text)
                return
            reader.record(start[0])
            try:
                yield from self._format.read(start, reader, calls)
            except Malformed:
                if calls.is_open:
                    calls.end(complete=False)
                self._add_text(reader.take_recorded())
            reader.take_recorded()

    def _add_call_event(self, event: Event) -> None:
        self._space = ""
        append_event(self._events, event)

    def _add_text(self, text: str) -> None:
        if self._space is not None:
            if not text.strip():
                self._space += text
                return
            text = text.lstrip() if self._calls.count else self._space + text
            self._space = None
        append_event(self._events, Text(text))


class ReasoningCalls:
    """Finds the calls of a model that forgot to end its reasoning first.

    Models also draft calls as they think. So only those at the very end of the reasoning count.
    """

    def __init__(self, tool_format: ToolFormat, rules: CallRules) -> None:
        self.calls: list[Event] = []
        self.source = ""  # The reasoning that is being held back, with the text of `calls`.
        self._arguments = tool_format, rules
        self._parser = ToolCallParser(*self._arguments)

    def push(self, text: str) -> str:
        """Add reasoning, and return the part that is known to be no call."""
        self.source += text
        return self._take(self._parser.push(text))

    def finish(self, cut_off: bool) -> str:
        """Return the rest of the reasoning. What then remains in `calls` came at its end."""
        reasoning = self._take(self._parser.finish(cut_off))
        return reasoning if self.calls and not cut_off else reasoning + self.release()

    def release(self) -> str:
        """Give up the calls that are being held back, and return their text."""
        source, self.source, self.calls = self.source, "", []
        self._parser = ToolCallParser(*self._arguments)
        return source

    def _take(self, events: list[Event]) -> str:
        reasoning = ""
        for event in events:
            if event == CallEnd(complete=False) or (self.calls and isinstance(event, Text)):
                return reasoning + self.release()
            if isinstance(event, Text):
                reasoning += event.text
                self.source = self.source[len(event.text) :]
            else:
                self.calls.append(event)
        return reasoning
