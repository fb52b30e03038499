"""Incremental detokenization, which takes constant time for each token."""

from lockstep.frontend.text.tokenizer import Tokenizer

REPLACEMENT_CHARACTER = "\ufffd"
MAX_PENDING_TOKENS = 16
MAX_CHARACTER_TOKENS = 4


class Detokenizer:
    """Decodes one token at a time, so that the text does not depend on the split into steps.

    New tokens are decoded together with those just before them, since spacing can depend on those.
    """

    def __init__(self, tokenizer: Tokenizer, keep_special: bool, starts_text: bool = False) -> None:
        """`starts_text` drops the space that a SentencePiece vocabulary puts before a text."""
        self._tokenizer = tokenizer
        self._drops_space = starts_text and tokenizer.adds_space
        self._keep_special = keep_special
        self._window: list[int] = []
        # How many of the window's tokens, and how many of its characters, have been returned.
        self._num_done = 0
        self._length_done = 0
        self.pending_text = ""  # The text that is being held back.

    def push(self, token: int) -> str:
        """Add a token and return the new text. Text that ends inside a character is held back."""
        if not self._tokenizer.has_text(token, self._keep_special):
            return ""
        self._window.append(token)
        if self._drops_space:
            self._drops_space, self._length_done = False, int(self._decode().startswith(" "))
        text = self.pending_text = self._decode()[self._length_done :]
        num_pending = len(self._window) - self._num_done
        if text and not text.endswith(REPLACEMENT_CHARACTER):
            return self._release(num_pending, held="")
        if num_pending > MAX_PENDING_TOKENS:
            # Of a long run of invalid bytes, only the last few can still become a character.
            return self._release(MAX_CHARACTER_TOKENS, held=text[-1:])
        return ""

    def _release(self, num_kept: int, held: str) -> str:
        text = self.pending_text.removesuffix(held)
        self._window = self._window[-num_kept:]
        self._num_done, self._length_done = num_kept, len(self._decode()) - len(held)
        self.pending_text = held
        return text

    def _decode(self) -> str:
        return self._tokenizer.decode_part(self._window, self._keep_special)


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
