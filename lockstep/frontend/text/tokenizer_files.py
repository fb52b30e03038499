"""Loads a checkpoint's tokenizer from whichever file it comes as, without running its code."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import tokenizers
from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lockstep.frontend.checkpoint_files import read_json
from lockstep.frontend.text import tiktoken_model

CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATE_FILE = "chat_template.jinja"
# A converted SentencePiece model must give this text the ids that its own library gives.
SAMPLE = "Tokens,  words and 12345 \uff21\ufb01 caf\u00e9s:\n\t\u4e16\u754c \U0001f642"


class LoadedTokenizer(NamedTuple):
    backend: tokenizers.Tokenizer
    # Transformers' tokenizer, which applies the chat template and names BOS and EOS.
    hf_tokenizer: Any


class _Token(msgspec.Struct):
    content: str


class _TiktokenConfig(msgspec.Struct):
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    chat_template: str | None = None


def load_tokenizer(folder: Path) -> LoadedTokenizer:
    """Raises a ValueError that names the file at fault."""
    config, *_ = [read_json(folder / name) for name in CONFIG_FILES]
    template = _read_template(folder / TEMPLATE_FILE)
    if (folder / "tokenizer.json").exists():
        if "auto_map" in config:  # It names a class of the checkpoint's own, which is not needed.
            return _load(PreTrainedTokenizerFast, folder)
        # Where Mistral's library is installed, transformers would otherwise prefer it to the file.
        return _load(AutoTokenizer, folder, mistral_format=False)
    if (folder / tiktoken_model.FILE_NAME).exists():
        return _load_tiktoken(folder, config, template)
    return _load_sentencepiece(folder, config.get("add_bos_token", True))


def _read_template(path: Path) -> str | None:
    try:
        return path.read_text("utf-8") if path.exists() else None
    except UnicodeError as error:
        raise ValueError(f"{path.name} is not UTF-8: {error}") from None


def _load_tiktoken(folder: Path, stored: dict[str, Any], template: str | None) -> LoadedTokenizer:
    try:
        config = msgspec.convert(stored, _TiktokenConfig)
    except msgspec.ValidationError as error:
        raise ValueError(f"tokenizer_config.json has a bad value: {error}") from None
    # Transformers would convert the file with another model's pattern, and takes a second to copy
    # a vocabulary that it is given. It needs none for the chat template.
    hf_tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()),
        bos_token=getattr(config.bos_token, "content", config.bos_token),
        eos_token=getattr(config.eos_token, "content", config.eos_token),
        chat_template=template or config.chat_template,
    )
    return LoadedTokenizer(tiktoken_model.convert_tiktoken(folder), hf_tokenizer)


def _load_sentencepiece(folder: Path, adds_bos: bool) -> LoadedTokenizer:
    try:
        original = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    except (OSError, RuntimeError) as error:
        raise ValueError(f"tokenizer.model is not a SentencePiece model: {error}") from None
    loaded = _load(PreTrainedTokenizerFast, folder, add_bos_token=adds_bos)
    if loaded.backend.encode(SAMPLE, add_special_tokens=False).ids != original.encode(SAMPLE):
        raise ValueError(
            "tokenizer.model cannot be converted so that it gives the same ids. Put a "
            "tokenizer.json beside it"
        )
    return loaded


def _load(kind: Any, folder: Path, **options: Any) -> LoadedTokenizer:
    try:
        hf_tokenizer = kind.from_pretrained(folder, trust_remote_code=False, **options)
        return LoadedTokenizer(hf_tokenizer.backend_tokenizer, hf_tokenizer)
    except Exception as error:  # A malformed value can cause any of Python's exceptions.
        _check_tokenizer_json(folder / "tokenizer.json")
        names = [name for name in (*CONFIG_FILES, "config.json") if (folder / name).exists()]
        raise ValueError(f"{' or '.join(names)} has a bad value: {error}") from None


def _check_tokenizer_json(path: Path) -> None:
    try:
        if path.exists():
            tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        raise ValueError(f"{path.name} is malformed: {error}") from None
