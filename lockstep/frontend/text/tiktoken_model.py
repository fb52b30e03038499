"""Converts a `tiktoken.model` to a tokenizer of the tokenizers library, which gives the same ids.

The file only ranks byte strings. The special tokens are in tokenizer_config.json, and the pattern
that splits a text into words is in the checkpoint's code, which is parsed and never run.
"""

import base64
import re
from pathlib import Path

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from lockstep.frontend.checkpoint_files import read_json, string_constants
from lockstep.frontend.text.byte_level import BYTE_OF, spell

FILE_NAME = "tiktoken.model"
CODE_FILES, PATTERN_NAME = "tokenization_*.py", "pat_str"
NUM_SPECIAL_TOKENS = 256  # Those that tokenizer_config.json does not name are reserved.
MAX_SPECIAL_TOKENS = 1 << 16


class _SpecialToken(msgspec.Struct):
    content: str
    special: bool = True


def convert_tiktoken(folder: Path) -> Tokenizer:
    ranks = _read_ranks(folder / FILE_NAME)
    # tiktoken joins the two neighbours that make the token of lowest rank, however they divide it.
    merges = [
        (token[:at], token[at:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for at in range(1, len(token))
        if token[:at] in ranks and token[at:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    words = pre_tokenizers.Split(_read_pattern(folder), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    special_tokens = _read_special_tokens(folder, first=len(ranks))
    tokenizer.add_tokens(special_tokens)
    for id_, token in enumerate(special_tokens, len(ranks)):
        if tokenizer.token_to_id(token.content) != id_:
            raise ValueError(f"tokenizer_config.json gives {token.content!r} a second id, {id_}")
    return tokenizer


def _read_ranks(path: Path) -> dict[str, int]:
    ranks = {}
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if line:
                token, rank = line.split()
                ranks[spell(base64.b64decode(token, validate=True))] = int(rank)
        except ValueError:
            message = f"line {number} of {path.name} is not a token in base64 and its rank"
            raise ValueError(message) from None
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= BYTE_OF.keys():
        raise ValueError(f"{path.name} must have every byte, and ranks that count up from 0")
    return ranks


def _read_pattern(folder: Path) -> Regex:
    for path in sorted(folder.glob(CODE_FILES)):
        if pattern := string_constants(path).get(PATTERN_NAME):
            try:
                # To tiktoken `{1,3}+` is possessive, but to this library it repeats the repetition.
                return Regex(re.sub(r"(\{\d+,\d*\})\+", r"\1", pattern))
            except Exception as error:  # The tokenizers library raises plain `Exception`.
                raise ValueError(f"{path.name} has a bad `{PATTERN_NAME}`: {error}") from None
    raise ValueError(
        f"{FILE_NAME} needs the pattern that splits words, and no {CODE_FILES} beside it assigns "
        f"a string to `{PATTERN_NAME}`. Copy that file from the checkpoint: it is read, not run"
    )


def _read_special_tokens(folder: Path, first: int) -> list[AddedToken]:
    """Return the tokens that follow the ranked ones, in the order of their ids."""
    listed = read_json(folder / "tokenizer_config.json").get("added_tokens_decoder")
    try:
        named = msgspec.convert(listed, dict[int, _SpecialToken], str_keys=True)
    except msgspec.ValidationError as error:
        raise ValueError(f"tokenizer_config.json has a bad added_tokens_decoder: {error}") from None
    if misplaced := [id_ for id_ in named if not first <= id_ < first + MAX_SPECIAL_TOKENS]:
        raise ValueError(
            f"tokenizer_config.json has a special token with the id {misplaced[0]}, which does not "
            f"follow the {first} tokens of {FILE_NAME}"
        )
    last = max([first + NUM_SPECIAL_TOKENS - 1, *named])
    tokens = (
        named.get(id_) or _SpecialToken(f"<|reserved_token_{id_}|>")
        for id_ in range(first, last + 1)
    )
    return [AddedToken(each.content, normalized=False, special=each.special) for each in tokens]
