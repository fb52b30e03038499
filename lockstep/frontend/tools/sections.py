"""The formats that write their calls inside a section, between special tokens."""

from abc import abstractmethod

from lockstep.frontend.tools.base import CallWriter, ToolFormat
from lockstep.frontend.tools.objects import read_arguments
from lockstep.frontend.tools.reader import SPACE, Match, Parser, Pattern, Reader, exactly


class SectionFormat(ToolFormat):
    """Its first three `special_tokens` open and close the section, and begin a call."""

    def __init__(self) -> None:
        opening, closing, begin = map(exactly, self.special_tokens[:3])
        self.start = Pattern(f"{opening}|{begin}")
        self.markers, self.loose_starts = self.special_tokens[:1], self.special_tokens[2:3]
        self._call_start, self._section_end = Pattern(SPACE + begin), Pattern(SPACE + closing)

    def read(self, start: Match, reader: Reader, calls: CallWriter) -> Parser[None]:
        if start[0] in self.markers:
            yield from reader.expect(self._call_start)
        yield from self._read_call(reader, calls)
        while (yield from reader.accept(self._call_start)):
            yield from self._read_call(reader, calls)
        yield from reader.accept(self._section_end)

    @abstractmethod
    def _read_call(self, reader: Reader, calls: CallWriter) -> Parser[None]:
        """Read what follows the token that begins a call."""


class JsonSectionFormat(SectionFormat):
    """A call is a name and JSON. The last two of five `special_tokens` end a call and a name."""

    head: Pattern  # Matches what precedes a call's arguments, with a group `name`.
    after_arguments = ""  # A pattern for what may stand before the token that ends a call.

    def __init__(self) -> None:
        super().__init__()
        _, closing, _, end, _ = map(exactly, self.special_tokens)
        self._call_end = Pattern(f"{self.after_arguments}(?:{SPACE}{end})?")
        self._text_end = Pattern(f"{self.after_arguments}{end}|{closing}")

    def _read_call(self, reader: Reader, calls: CallWriter) -> Parser[None]:
        name = (yield from reader.expect(self.head))["name"]
        yield from read_arguments(name, reader, calls, self._text_end)
        yield from reader.accept(self._call_end)
        reader.record()
