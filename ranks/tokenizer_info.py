"""What the engine needs to know of the tokenizer. Only the front end turns text into tokens."""

import msgspec


class TokenizerInfo(msgspec.Struct, frozen=True):
    json: str  # The contents of tokenizer.json, for compiling grammars.
    eos_tokens: list[int]
    # The tokens that end a line or a sentence. Giving them turns loop detection on.
    sentence_end_tokens: frozenset[int] | None = None
