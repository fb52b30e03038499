"""The formats that write a name and JSON arguments between special tokens, inside a section."""

from lockstep.frontend.tools.base import CallWriter, ToolFormat
from lockstep.frontend.tools.objects import read_arguments
from lockstep.frontend.tools.reader import SPACE, Match, Parser, Pattern, Reader, exactly


class SectionFormat(ToolFormat):
    """Its `special_tokens` open and close the section, begin and end a call, and end a name."""

    head: Pattern  # Matches what precedes a call's arguments, with a group `name`.
    after_arguments = ""  # A pattern for what may stand before the token that ends a call.

    def __init__(self) -> None:
        opening, closing, begin, end, _ = map(exactly, self.special_tokens)
        self.start = Pattern(f"{opening}|{begin}")
        self.markers, self.loose_starts = self.special_tokens[:1], self.special_tokens[2:3]
        self._call_start, self._section_end = Pattern(SPACE + begin), Pattern(SPACE + closing)
        self._call_end = Pattern(f"{self.after_arguments}(?:{SPACE}{end})?")
        self._text_end = Pattern(f"{self.after_arguments}{end}|{closing}")

    def read(self, start: Match, reader: Reader, calls: CallWriter) -> Parser[None]:
        if start[0] in self.markers:
            yield from reader.expect(self._call_start)
        while True:
            name = (yield from reader.expect(self.head))["name"]
            yield from read_arguments(name, reader, calls, self._text_end)
            yield from reader.accept(self._call_end)
            reader.record()
            if not (yield from reader.accept(self._call_start)):
                break
        yield from reader.accept(self._section_end)
