"""Reads a checkpoint's tokenizer and chat templates, without running its code."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import tokenizers
from sentencepiece import SentencePieceProcessor
from transformers import PreTrainedTokenizerFast

from lockstep.frontend.checkpoint_files import read_json
from lockstep.frontend.text import tiktoken_model

TOKENIZER_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
TEMPLATE_FILE, MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
# A converted SentencePiece model must give this text the ids that its own library gives.
SAMPLE = "Tokens,  words and 12345 \uff21\ufb01 caf\u00e9s:\n\t\u4e16\u754c \U0001f642"


class AddedToken(msgspec.Struct, kw_only=True):
    """An entry of `added_tokens` in tokenizer.json."""

    id: int = -1
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = True


class _NamedTokens(msgspec.Struct):
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None
    sep_token: str | AddedToken | None = None


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Config(_NamedTokens):
    add_bos_token: bool = True
    added_tokens_decoder: dict[int, AddedToken] = {}
    chat_template: str | list[_NamedTemplate] | None = None


class TokenizerFiles(NamedTuple):
    parts: dict[str, Any]  # The top-level keys of tokenizer.json, as yet undecoded.
    added_tokens: list[AddedToken]
    named_tokens: dict[str, str]  # The texts of `bos_token`, `eos_token` and so on.
    templates: dict[str, str]  # By name. A checkpoint's only one is "default".


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    """Raises a ValueError that names the file at fault."""
    config = _read(folder / CONFIG_FILE, _Config)
    older = _read(folder / "special_tokens_map.json", _NamedTokens)
    source, own_names = _read_tokenizer(folder, config)
    named = own_names | {
        name: token if isinstance(token, str) else token.content
        for name in _NamedTokens.__struct_fields__
        if (token := getattr(config, name) or getattr(older, name))
    }
    try:
        parts = msgspec.json.decode(source, type=dict[str, msgspec.Raw])
        added = msgspec.json.decode(parts.get("added_tokens", b"[]"), type=list[AddedToken])
    except msgspec.DecodeError as error:
        raise ValueError(f"{TOKENIZER_FILE} is malformed: {error}") from None
    # Some checkpoints list their newest tokens only in the config.
    taken = {key for token in added for key in (token.id, token.content)}
    for id_, token in sorted(config.added_tokens_decoder.items()):
        if taken.isdisjoint((id_, token.content)):
            added.append(msgspec.structs.replace(token, id=id_))
    return TokenizerFiles(parts, added, named, _templates(folder, config))


def _read(path: Path, kind: type[Any]) -> Any:
    try:
        return msgspec.convert(read_json(path), kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path.name} has a bad value: {error}") from None


def _read_tokenizer(folder: Path, config: _Config) -> tuple[bytes | str, dict[str, str]]:
    """Return the text of a tokenizer.json, and any tokens that the tokenizer's own file names.

    transformers is not asked for a tokenizer.json, since it rebuilds one by its class's name.
    """
    if (folder / TOKENIZER_FILE).exists():
        return (folder / TOKENIZER_FILE).read_bytes(), {}
    if (folder / tiktoken_model.FILE_NAME).exists():
        return tiktoken_model.convert_tiktoken(folder).to_str(), {}
    return _convert_sentencepiece(folder, config.add_bos_token)


def _convert_sentencepiece(folder: Path, adds_bos: bool) -> tuple[str, dict[str, str]]:
    try:
        original = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    except (OSError, RuntimeError) as error:
        raise ValueError(f"tokenizer.model is not a SentencePiece model: {error}") from None
    ids = {"bos_token": original.bos_id(), "eos_token": original.eos_id()}
    named = {name: original.id_to_piece(id_) for name, id_ in ids.items() if id_ >= 0}
    try:
        converted: tokenizers.Tokenizer = PreTrainedTokenizerFast.from_pretrained(
            folder, trust_remote_code=False, add_bos_token=adds_bos
        ).backend_tokenizer
    except Exception as error:  # A malformed value can cause any of Python's exceptions.
        raise ValueError(f"{CONFIG_FILE} or added_tokens.json has a bad value: {error}") from None
    if converted.encode(SAMPLE, add_special_tokens=False).ids != original.encode(SAMPLE):
        raise ValueError(
            "tokenizer.model cannot be converted so that it gives the same ids. Put a "
            f"{TOKENIZER_FILE} beside it"
        )
    return converted.to_str(), named


def _templates(folder: Path, config: _Config) -> dict[str, str]:
    """Files of their own take the place of the config's templates."""
    paths = {path.stem: path for path in sorted(folder.glob(f"{MORE_TEMPLATES}/*.jinja"))}
    if (folder / TEMPLATE_FILE).exists():
        paths["default"] = folder / TEMPLATE_FILE
    if paths:
        return {name: _read_template(path) for name, path in paths.items()}
    listed = config.chat_template or _read(folder / "chat_template.json", _Config).chat_template
    if isinstance(listed, str):
        return {"default": listed}
    return {each.name: each.template for each in listed or ()}


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path.name} is not UTF-8: {error}") from None
