"""Incremental detokenization, which takes constant time for each token."""

from lockstep.frontend.text.tokenizer import REPLACEMENT_CHARACTER, Tokenizer

MAX_PENDING_TOKENS = 16
MAX_CHARACTER_TOKENS = 4


class Detokenizer:
    """Decodes one token at a time, so that the text does not depend on the split into steps."""

    def __init__(self, tokenizer: Tokenizer, keep_special: bool, starts_text: bool = False) -> None:
        """`starts_text` drops the space that a SentencePiece vocabulary puts before a text."""
        self._tokenizer = tokenizer
        self._starts_text = starts_text
        self._keep_special = keep_special
        self._pending: list[int] = []
        self._length_done = 0  # How many of their characters have been returned.
        self.pending_text = ""  # The text that is being held back.

    def whole_texts(self, tokens: list[int]) -> list[str] | None:
        """Return each token's text, if none depends on another. They then need not be pushed."""
        if self._pending or self._starts_text:
            return None
        texts = [*map(self._tokenizer.whole_text, tokens)]
        return texts if all(texts) else None

    def push(self, token: int) -> str:
        """Add a token and return the new text. Text that ends inside a character is held back."""
        if texts := self.whole_texts([token]):
            return texts[0]
        if not self._tokenizer.has_text(token, self._keep_special):
            return ""
        self._pending.append(token)
        text = self._decode_pending()[self._length_done :]
        if text and not text.endswith(REPLACEMENT_CHARACTER):
            self._pending, self._length_done, self.pending_text = [], 0, ""
            self._starts_text = False
            return text
        if len(self._pending) <= MAX_PENDING_TOKENS:
            self.pending_text = text
            return ""
        # Of a long run of invalid bytes, only the last few can still become a character.
        del self._pending[:-MAX_CHARACTER_TOKENS]
        self._length_done = len(self._decode_pending()) - 1
        self.pending_text = text[-1:]
        return text[:-1]

    def _decode_pending(self) -> str:
        decode = self._tokenizer.decode if self._starts_text else self._tokenizer.decode_part
        return decode(self._pending, self._keep_special)


class TextOffsets:
    """Says where in the decoded text each token begins.

    All the tokens of a character that takes several have that character's offset.
    """

    def __init__(self, detokenizer: Detokenizer, start: int) -> None:
        self._detokenizer = detokenizer
        self._length = start

    def push(self, token: int) -> int:
        length, before = self._length, self._detokenizer.pending_text
        text = self._detokenizer.push(token)
        self._length += len(text)
        if text.startswith(before) and len(text) > len(before):
            return length + len(before)  # What was held back has turned out to be invalid.
        return length + len(before.rstrip(REPLACEMENT_CHARACTER))
