"""What the front end knows about the model: its tokenizer, defaults and output formats."""

import json
from pathlib import Path
from typing import Any

import msgspec

from lockstep.config import FrontendConfig
from lockstep.frontend.openai.schema import GenerationRequest
from lockstep.frontend.text.tokenizer import Tokenizer
from lockstep.frontend.tools import COMMON_TOOL_FORMAT, DEFAULT_TOOL_FORMATS, TOOL_FORMATS

# The sampling parameters whose defaults a checkpoint can set in its generation_config.json.
DEFAULTED_PARAMETERS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
REASONING_MARKERS = ("<think>", "</think>")


class ServedModel:
    """Read from the checkpoint's config and tokenizer files. It holds no weights."""

    def __init__(self, folder: Path, config: FrontendConfig) -> None:
        model_config = _read_json(folder / "config.json")
        generation_config = _read_json(folder / "generation_config.json")
        self.names = config.served_model_name
        self.force_greedy = config.force_greedy
        self.expert_metrics = config.expert_metrics
        self.tokenizer = Tokenizer(folder, config.chat_template)
        self.sentence_end_tokens = (
            self.tokenizer.sentence_end_tokens() if config.content_loop_watchdog else None
        )
        self.eos_tokens = _eos_tokens(self.tokenizer, model_config, generation_config)

        self.defaults = {
            key: generation_config[key] for key in DEFAULTED_PARAMETERS if key in generation_config
        }
        self.max_new_tokens = generation_config.get("max_new_tokens")
        try:
            msgspec.convert(self.defaults | {"max_tokens": self.max_new_tokens}, GenerationRequest)
        except msgspec.ValidationError as error:
            raise ValueError(f"generation_config.json has a bad default: {error}") from None

        default_format = DEFAULT_TOOL_FORMATS.get(model_config["model_type"], COMMON_TOOL_FORMAT)
        self.tool_format = TOOL_FORMATS[config.tool_call_parser or default_format]
        self.reasoning_tokens = _reasoning_tokens(self.tokenizer, config.reasoning_parser)


def _read_json(path: Path) -> dict[str, Any]:
    """Return a config file's values other than null. A missing file counts as empty."""
    values = json.loads(path.read_bytes()) if path.exists() else {}
    return {key: value for key, value in values.items() if value is not None}


def _eos_tokens(
    tokenizer: Tokenizer, model_config: dict[str, Any], generation_config: dict[str, Any]
) -> frozenset[int]:
    """Return the tokenizer's end token, together with those that the config files declare."""
    text_config = model_config.get("text_config", {})
    fallback = text_config.get("eos_token_id") or model_config.get("eos_token_id")
    declared = generation_config.get("eos_token_id", fallback)
    tokens = [tokenizer.eos_token, *(declared if isinstance(declared, list) else [declared])]
    return frozenset(token for token in tokens if token is not None)


def _reasoning_tokens(tokenizer: Tokenizer, parser: str | None) -> tuple[int, int] | None:
    """Return the tokens that start and end reasoning, or None if reasoning is not parsed."""
    if parser == "none":
        return None
    start, end = map(tokenizer.added_token, REASONING_MARKERS)
    if start is not None and end is not None:
        return start, end
    if parser is not None:
        raise ValueError("--reasoning-parser needs the tokens <think> and </think>")
    return None
