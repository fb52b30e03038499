"""Drafting without a model: where the last tokens occurred before, guess what followed then."""

SHORTEST_MATCH = 2
LONGEST_MATCH = 16
# A match this long is taken for a copy. After an edit the copy tends to go on near where it broke
# off, so there even one token is a match, and counts as longer than it is.
COPY_MATCH = 3
HEAD_START = 2
MAX_INSERTED = 23
MAX_DELETED = 4


class NgramProposer:
    """For one sequence, whose tokens only ever grow."""

    def __init__(self, most_drafts: int) -> None:
        self._most_drafts = most_drafts
        self._text = ""  # One character a token, so that the search is Python's own.
        self._copy: tuple[int, int] | None = None  # How far its source and the text had come.

    def __call__(self, tokens: list[int]) -> list[int]:
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        matched, after = self._longest_match()
        if matched <= COPY_MATCH:
            matched, after = self._resumed(max(matched, 1)) or (matched, after)
        if matched >= COPY_MATCH:
            self._copy = after, len(tokens)
        # A long match earns a long draft. One that overlaps the end is a loop, and repeats.
        period, count = len(tokens) - after, min(matched + 1, self._most_drafts) if matched else 0
        return [tokens[after + i % period] for i in range(count)]

    def _longest_match(self) -> tuple[int, int]:
        """The length and end of the latest. A longer match cannot end later than a shorter one."""
        text = self._text
        matched, after = 0, len(text) - 1
        for length in range(SHORTEST_MATCH, LONGEST_MATCH + 1):
            found = text.rfind(text[-length:], 0, after)
            if found < 0:
                break
            matched, after = length, found + length
        return matched, after

    def _resumed(self, length: int) -> tuple[int, int] | None:
        if not self._copy:
            return None
        text, (source, reached) = self._text, self._copy
        if (since := len(text) - reached) > MAX_INSERTED:
            return None
        end = min(source + since + MAX_DELETED, len(text) - 1)
        found = text.find(text[-length:], max(source - length + 1, 0), end)
        return (length + HEAD_START, found + length) if found >= 0 else None
