"""The checkpoint's tokenizer, which the tokenizers library runs as its file describes it."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path

import msgspec
import tokenizers
from tokenizers import decoders, normalizers

from lockstep.frontend.text.byte_level import BYTE_OF
from lockstep.frontend.text.control_tokens import MARK, ControlTokens, is_control
from lockstep.frontend.text.long_text import encode_in_pieces
from lockstep.frontend.text.tokenizer_files import TOKENIZER_FILE, read_tokenizer_files

CACHED_TEXTS = 1 << 15  # A few megabytes, and nearly all of any text's tokens.
REPLACEMENT_CHARACTER = "\ufffd"
SENTENCE_END = re.compile(r"""[\n.!?\u3002\uff01\uff1f]["')\]*\u201d\u2019]*\s*\Z""")
# How a SentencePiece vocabulary writes a space, and a byte that is not a character of its own.
SPACE_PIECE, BYTE_PIECE = "\u2581", re.compile("<0x([0-9A-F]{2})>")


class Tokenizer:
    """Encodes text, and decodes token ids."""

    def __init__(self, folder: Path) -> None:
        files = read_tokenizer_files(folder)
        self.named_tokens, self.templates = files.named_tokens, files.templates
        controls = [each for each in files.added_tokens if is_control(each.content, each.special)]
        self.control_tokens = ControlTokens([token.content for token in controls])
        for token in controls:
            token.normalized = False  # Or it would be looked for after the marks have gone.
        self.source = msgspec.json.encode(files.parts | {"added_tokens": files.added_tokens})
        self._backend = _load(self.source)
        for token in files.added_tokens:
            if (found := self._backend.token_to_id(token.content)) != token.id:
                raise ValueError(
                    f"{TOKENIZER_FILE} or tokenizer_config.json lists {token.content!r} as token "
                    f"{token.id}, but the tokenizers library makes it {found}"
                )
        own_steps = [] if self._backend.normalizer is None else [self._backend.normalizer]
        self._backend.normalizer = normalizers.Sequence([normalizers.Replace(MARK, ""), *own_steps])
        eos_text = self.named_tokens.get("eos_token")
        self.eos_token: int | None = self._backend.token_to_id(eos_text) if eos_text else None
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
        # The BOS token, if it is what the tokenizer puts before every text.
        prefix = "".join(map(self.token_string, self._prefix))
        self._bos_text = prefix if prefix == self.named_tokens.get("bos_token") else None
        decoder = self._backend.decoder
        self._is_sentencepiece = bool(decoder) and SPACE_PIECE.encode() in decoder.__getstate__()
        # Whether encoding puts a space before a text.
        space = self._backend.token_to_id(SPACE_PIECE) if self._is_sentencepiece else None
        self._adds_space = space is not None and not self._backend.decode([space])
        # A decoder may treat the start of a text specially, so a later part follows this word.
        self._word = self._encode_piece("a")
        self._word_length = len(self.decode(self._word))
        self.whole_text = lru_cache(CACHED_TEXTS)(self._whole_text)

    @property
    def size(self) -> int:
        return int(self._backend.get_vocab_size())

    def to_json(self) -> str:
        """Return the tokenizer for grammars, which encode text from the middle of an answer."""
        text = self.source.decode()
        if not self._adds_space:
            return text
        spaces = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_PIECE}
        return json.dumps(json.loads(text) | {"normalizer": spaces, "pre_tokenizer": None})

    def added_token(self, text: str) -> int | None:
        """Return the id of the added token with exactly this text, or None."""
        return self._added_ids.get(text)

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        return list(chain.from_iterable(self.encode_in_pieces(text, add_special)))

    def encode_part(self, text: str) -> list[int]:
        """Return the tokens of a text that follows a line break, so that no space is added."""
        if not self._adds_space:
            return self.encode(text)
        return self.encode(f"\n{text}")[len(self.encode("\n")) :]

    def encode_in_pieces(self, text: str, add_special: bool) -> Iterator[list[int]]:
        """Yield the text's token ids a few thousand at a time, so that the caller can stop."""
        has_bos = self._bos_text and text.startswith(self._bos_text)
        yield self._prefix if add_special and not has_bos else []
        yield from encode_in_pieces(self._encode_piece, text)
        yield self._suffix if add_special else []

    def encode_chat(self, text: str) -> Iterator[list[int]]:
        """Like `encode_in_pieces`, for a rendered chat. Most templates write BOS themselves."""
        if self._bos_text and not text.lstrip().startswith(self._bos_text):
            yield self._prefix
        yield from self.encode_in_pieces(text, add_special=False)

    def decode(self, tokens: list[int], keep_special: bool = False) -> str:
        """Return the text of tokens that begin a text."""
        return str(self._backend.decode(tokens, skip_special_tokens=not keep_special))

    def decode_part(self, tokens: list[int], keep_special: bool = False) -> str:
        """Return the text that tokens add to those before them, with any space at its start."""
        return self.decode(self._word + tokens, keep_special)[self._word_length :]

    def _whole_text(self, token: int) -> str:
        """Return what a token adds to a text. Empty for an added token, or part of a character."""
        text = "" if token in self.added_tokens else self.decode_part([token])
        return "" if text.endswith(REPLACEMENT_CHARACTER) else text

    def has_text(self, token: int, keep_special: bool) -> bool:
        """Return whether `decode` writes this token. Models have more rows than tokens."""
        if token in self._special_ids:
            return keep_special
        return self._backend.id_to_token(token) is not None

    def sentence_end_tokens(self) -> frozenset[int]:
        """Return the tokens that end a line or a sentence."""
        texts = self._backend.decode_batch([[token] for token in range(self.size)])
        return frozenset(token for token, text in enumerate(texts) if SENTENCE_END.search(text))

    def token_string(self, token: int) -> str:
        """Return a token as it is written in the vocabulary."""
        return str(self._backend.id_to_token(token) or "")

    def token_bytes(self, token: int) -> bytes:
        """Return a token's bytes, which are exact even if it is only part of a character."""
        string = self.token_string(token)
        if self._is_sentencepiece:
            byte = BYTE_PIECE.fullmatch(string)
            return bytes.fromhex(byte[1]) if byte else string.replace(SPACE_PIECE, " ").encode()
        is_byte_level = isinstance(self._backend.decoder, decoders.ByteLevel)
        if is_byte_level and token not in self.added_tokens and BYTE_OF.keys() >= set(string):
            return bytes(BYTE_OF[character] for character in string)
        return self.decode_part([token], keep_special=True).encode()

    def _encode_piece(self, text: str) -> list[int]:
        # Only the batch form of this call releases the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _load(source: bytes) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_buffer(source)
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        raise ValueError(f"{TOKENIZER_FILE} is malformed: {error}") from None
