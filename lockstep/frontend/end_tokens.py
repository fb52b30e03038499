"""Finds the tokens that end an answer, and checks them against the model's vocabulary."""

from collections.abc import Iterable
from typing import Any

from lockstep.frontend.protocol.options import Json
from lockstep.frontend.text.tokenizer import Tokenizer


class DeclaredEnds:
    """The values of `eos_token_id` in config.json and generation_config.json."""

    def __init__(self, model_config: Json, generation_config: Json) -> None:
        nested = model_config.get("text_config")
        text_config = model_config | (nested if isinstance(nested, dict) else {})
        self._vocab_size: int | None = text_config.get("vocab_size")
        in_config = text_config.get("eos_token_id") or model_config.get("eos_token_id")
        self._by_file = {"config.json": _token_ids(in_config, "config.json")}
        if (declared := generation_config.get("eos_token_id")) is not None:
            self._by_file["generation_config.json"] = _token_ids(declared, "generation_config.json")

    def with_tokenizer(self, tokenizer: Tokenizer, texts: Iterable[str]) -> frozenset[int]:
        """Return them, the tokenizer's end token, and those of `texts` that are tokens."""
        size = self._vocab_size or tokenizer.size
        own = [] if tokenizer.eos_token is None else [tokenizer.eos_token]
        checked = {f"eos_token_id in {name}": ids for name, ids in self._by_file.items()}
        for source, ids in (checked | {"eos_token in tokenizer_config.json": own}).items():
            if outside := [token for token in ids if not 0 <= token < size]:
                raise ValueError(
                    f"{source} is token {outside[0]}, outside the model's vocabulary of {size}"
                )
        declared = self._by_file.get("generation_config.json", self._by_file["config.json"])
        named = (token for token in map(tokenizer.added_token, texts) if token is not None)
        return frozenset([*own, *declared, *named])


def _token_ids(value: Any, file_name: str) -> list[int]:
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in ids):
        raise ValueError(
            f"eos_token_id in {file_name} must be a token id or a list of them, not {value!r}"
        )
    return ids
