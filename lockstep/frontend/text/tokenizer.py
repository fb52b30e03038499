"""The checkpoint's tokenizer."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from tokenizers.decoders import ByteLevel
from transformers import AutoTokenizer

from lockstep.frontend.text.long_text import encode_in_pieces

SENTENCE_END = re.compile(r"""[\n.!?\u3002\uff01\uff1f]["')\]*\u201d\u2019]*\s*\Z""")

# Byte-level vocabularies write printable bytes as themselves, and the others as U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_OTHERS)}


class Tokenizer:
    """Encodes text, and decodes token ids."""

    def __init__(self, folder: Path) -> None:
        self.hf_tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.eos_token: int | None = self.hf_tokenizer.eos_token_id
        self._backend = self.hf_tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {id_: token.content for id_, token in added.items()}
        self._added_ids = {text: id_ for id_, text in self.added_tokens.items()}
        self._special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        # The special tokens that the tokenizer puts before and after a text.
        sample = self._backend.encode("a")
        own = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None] or [0]
        self._prefix, self._suffix = sample.ids[: own[0]], sample.ids[own[-1] + 1 :]

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def added_token(self, text: str) -> int | None:
        """Return the id of the added token with exactly this text, or None."""
        return self._added_ids.get(text)

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        return list(chain.from_iterable(self.encode_in_pieces(text, add_special)))

    def encode_in_pieces(self, text: str, add_special: bool) -> Iterator[list[int]]:
        """Yield the text's token ids a few thousand at a time, so that the caller can stop."""
        yield self._prefix if add_special else []
        yield from encode_in_pieces(self._encode_piece, text)
        yield self._suffix if add_special else []

    def decode(self, tokens: list[int], keep_special: bool = False) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=not keep_special))

    def has_text(self, token: int, keep_special: bool) -> bool:
        """Return whether `decode` writes this token. Models have more rows than tokens."""
        if token in self._special_ids:
            return keep_special
        return self._backend.id_to_token(token) is not None

    def sentence_end_tokens(self) -> frozenset[int]:
        """Return the tokens that end a line or a sentence."""
        texts = self._backend.decode_batch(
            [[token] for token in range(self._backend.get_vocab_size())]
        )
        return frozenset(token for token, text in enumerate(texts) if SENTENCE_END.search(text))

    def token_string(self, token: int) -> str:
        """Return a token as it is written in the vocabulary."""
        return str(self._backend.id_to_token(token) or "")

    def token_bytes(self, token: int) -> bytes:
        """Return a token's bytes, which are exact even if it is only part of a character."""
        if token not in self.added_tokens and isinstance(self._backend.decoder, ByteLevel):
            string = self.token_string(token)
            if all(character in BYTE_OF for character in string):
                return bytes(BYTE_OF[character] for character in string)
        return self.decode([token], keep_special=True).encode()

    def _encode_piece(self, text: str) -> list[int]:
        # Only the batch form of this call releases the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
