"""Drafts without a model (prompt lookup): proposes what followed the last tokens earlier on."""

SHORTEST_MATCH = 2
LONGEST_MATCH = 16
# A match this long is taken to mean that the answer is copying earlier text.
COPY_MATCH = 3
# After an edit, a copy tends to resume near where it broke off. So there even one token is a
# match, and it counts as this much longer than it is.
RESUME_BONUS = 2
# The most tokens that such an edit can insert, and delete.
MAX_INSERTED = 23
MAX_DELETED = 4


class NgramProposer:
    """Proposes for one sequence, whose tokens must only ever grow."""

    def __init__(self, max_drafts: int) -> None:
        self._max_drafts = max_drafts
        self._text = ""  # One character for each token, so that `str.rfind` does the search.
        # When the answer last copied: where the source had got to, and the length of the text.
        self._copy: tuple[int, int] | None = None

    def __call__(self, tokens: list[int], pending: list[int] | None = None) -> list[int]:
        """Return up to n + 1 drafts for a match of n tokens.

        With a step in flight that verifies the `pending` drafts, they follow what the match says
        that step will give.
        """
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        length, end = self._longest_match()
        if length <= COPY_MATCH:
            length, end = self._resumed_copy(max(length, 1)) or (length, end)
        if length >= COPY_MATCH:
            self._copy = end, len(tokens)
        if not length:
            return []
        period = len(tokens) - end  # Drafts that run past the end of the text repeat themselves.
        count, skipped = min(length + 1, self._max_drafts), 0
        if pending is not None:
            differing = (i for i, draft in enumerate(pending) if draft != tokens[end + i % period])
            skipped = next(differing, len(pending)) + 1
        return [tokens[end + i % period] for i in range(skipped, skipped + count)]

    def _longest_match(self) -> tuple[int, int]:
        """Return the length and end of the longest, latest earlier match of the last tokens."""
        text = self._text
        longest, end = 0, len(text) - 1
        for length in range(SHORTEST_MATCH, LONGEST_MATCH + 1):
            found = text.rfind(text[-length:], 0, end)  # It cannot end later than a shorter match.
            if found < 0:
                break
            longest, end = length, found + length
        return longest, end

    def _resumed_copy(self, length: int) -> tuple[int, int] | None:
        """Look for the last `length` tokens near where the last copy broke off."""
        if not self._copy:
            return None
        text, (source, text_length) = self._text, self._copy
        if (inserted := len(text) - text_length) > MAX_INSERTED:
            return None
        end = min(source + inserted + MAX_DELETED, len(text) - 1)
        found = text.find(text[-length:], max(source - length + 1, 0), end)
        return (length + RESUME_BONUS, found + length) if found >= 0 else None
