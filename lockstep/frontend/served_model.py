"""What the front end knows about the model: its tokenizer, defaults and output formats."""

import json
from pathlib import Path
from typing import Any

import msgspec

from lockstep.config import FrontendConfig
from lockstep.frontend.errors import ApiError
from lockstep.frontend.protocol.options import GenerationOptions
from lockstep.frontend.text.chat_template import ChatTemplate
from lockstep.frontend.text.deepseek_v4 import DeepSeekV4Renderer
from lockstep.frontend.text.renderers import JinjaRenderer, Renderer
from lockstep.frontend.text.template_traits import read_traits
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
        self.one_line_json = config.disable_any_whitespace
        self.tokenizer = Tokenizer(folder)
        self.sentence_end_tokens = (
            self.tokenizer.sentence_end_tokens() if config.content_loop_watchdog else None
        )
        self.eos_tokens = _eos_tokens(self.tokenizer, model_config, generation_config)

        self.defaults, self.max_new_tokens = _sampling_defaults(generation_config, config)
        self.reasoning_tokens = _reasoning_tokens(self.tokenizer, config.reasoning_parser)
        self._read_template(folder, model_config["model_type"], config)

    @property
    def chat(self) -> ChatTemplate:
        if self._chat is None:
            raise ApiError("This model has no chat template. Give it one with --chat-template.")
        return self._chat

    def _read_template(self, folder: Path, model_type: str, config: FrontendConfig) -> None:
        """Find the chat template, and let it decide the format of tool calls and of reasoning."""
        default_format = DEFAULT_TOOL_FORMATS.get(model_type, COMMON_TOOL_FORMAT)
        self.tool_format = TOOL_FORMATS[config.tool_call_parser or default_format]
        self.reasoning_lead_token: int | None = None
        self._chat: ChatTemplate | None = None
        hf_tokenizer = self.tokenizer.hf_tokenizer
        hf_tokenizer.chat_template = config.chat_template or hf_tokenizer.chat_template
        renderer: Renderer
        if hf_tokenizer.chat_template:
            renderer = JinjaRenderer(hf_tokenizer)
        elif model_type == "deepseek_v4":
            renderer = DeepSeekV4Renderer(folder)
        else:
            return
        traits = read_traits(renderer)
        if traits.tool_format and not config.tool_call_parser:
            self.tool_format = traits.tool_format
        if len(lead := self.tokenizer.encode(traits.before_reasoning)) == 1:
            self.reasoning_lead_token = lead[0]
        variables = config.default_chat_template_kwargs
        self._chat = ChatTemplate(renderer, traits, self.tool_format, variables)


def _sampling_defaults(
    generation_config: dict[str, Any], config: FrontendConfig
) -> tuple[dict[str, Any], int | None]:
    """Return the defaults of the sampling parameters, and that of a chat's `max_tokens`."""
    overrides = config.override_generation_config
    if unknown := overrides.keys() - {*DEFAULTED_PARAMETERS, "max_new_tokens"}:
        raise ValueError(f"--override-generation-config cannot set `{min(unknown)}`")
    values = (generation_config if config.generation_config == "auto" else {}) | overrides
    defaults = {key: values[key] for key in DEFAULTED_PARAMETERS if key in values}
    max_new_tokens = values.get("max_new_tokens")
    try:
        msgspec.convert(defaults | {"max_tokens": max_new_tokens}, GenerationOptions)
    except msgspec.ValidationError as error:
        source = "generation_config.json" + (" or its override" if overrides else "")
        raise ValueError(f"{source} has a bad default: {error}") from None
    return defaults, max_new_tokens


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
