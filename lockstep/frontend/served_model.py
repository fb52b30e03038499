"""What the front end knows about the model: its tokenizer, defaults and output formats."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from lockstep.config import FrontendConfig
from lockstep.frontend.checkpoint_files import read_json
from lockstep.frontend.end_tokens import DeclaredEnds
from lockstep.frontend.errors import ApiError
from lockstep.frontend.harmony.renderer import HarmonyRenderer
from lockstep.frontend.protocol.options import GenerationOptions
from lockstep.frontend.text.chat_template import ChatTemplate
from lockstep.frontend.text.deepseek_v4 import DeepSeekV4Renderer
from lockstep.frontend.text.deepseek_v32 import DeepSeekV32Renderer
from lockstep.frontend.text.renderers import JinjaRenderer, Renderer
from lockstep.frontend.text.template_traits import TemplateTraits, read_traits
from lockstep.frontend.text.tokenizer import Tokenizer
from lockstep.frontend.text.tokenizer_files import TEMPLATE_FILE
from lockstep.frontend.tools import COMMON_TOOL_FORMAT, DEFAULT_TOOL_FORMATS, TOOL_FORMATS, harmony

# The sampling parameters whose defaults a checkpoint can set in its generation_config.json.
DEFAULTED_PARAMETERS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
REASONING_MARKERS, MISTRAL_MARKERS = ("<think>", "</think>"), ("[THINK]", "[/THINK]")
HARMONY_PARSER = "openai_gptoss"
# The families whose checkpoints come with an encoder instead of a chat template.
ENCODINGS: dict[str, Callable[[Path], Renderer]] = {
    "deepseek_v32": DeepSeekV32Renderer,
    "deepseek_v4": DeepSeekV4Renderer,
}


class ServedModel:
    """Read from the checkpoint's config and tokenizer files. It holds no weights."""

    def __init__(self, folder: Path, config: FrontendConfig) -> None:
        model_config = read_json(folder / "config.json")
        generation_config = read_json(folder / "generation_config.json")
        declared_ends = DeclaredEnds(model_config, generation_config)
        self.names = config.served_model_name
        self.force_greedy = config.force_greedy
        self.one_line_json = config.disable_any_whitespace
        self.defaults, self.max_new_tokens = _sampling_defaults(generation_config, config)
        self.tokenizer = tokenizer = Tokenizer(folder)
        self.sentence_end_tokens = (
            tokenizer.sentence_end_tokens() if config.content_loop_watchdog else None
        )

        model_type = model_config["model_type"]
        template = _find_renderer(folder, model_type, tokenizer, config.chat_template)
        family_format = TOOL_FORMATS[DEFAULT_TOOL_FORMATS.get(model_type, COMMON_TOOL_FORMAT)]
        own_format = (template and template[1].tool_format) or family_format
        self.tool_format = TOOL_FORMATS.get(config.tool_call_parser or "", own_format)
        end_tokens = own_format.end_tokens + self.tool_format.end_tokens
        self.eos_tokens = declared_ends.with_tokenizer(tokenizer, end_tokens)

        is_named = config.tool_call_parser == "openai" or config.reasoning_parser == HARMONY_PARSER
        has_channels = tokenizer.added_token(harmony.CHANNEL) is not None
        self.uses_harmony = is_named or (has_channels and own_format is TOOL_FORMATS["openai"])
        self.reasoning_markers: tuple[str, str] | None
        if self.uses_harmony:
            _check_harmony(tokenizer, config)
            self.tool_format = TOOL_FORMATS["openai"]
            self.reasoning_markers = harmony.MESSAGE, harmony.END
        else:
            self.reasoning_markers = _reasoning_markers(tokenizer, config.reasoning_parser)

        self.reasoning_lead_token: int | None = None
        self._chat: ChatTemplate | None = None
        if template:
            self._use_template(*template, config.default_chat_template_kwargs)

    @property
    def chat(self) -> ChatTemplate:
        if self._chat is None:
            raise ApiError(
                "This model has no chat template. Use /v1/completions, or give it one with "
                "--chat-template."
            )
        return self._chat

    def _use_template(
        self, renderer: Renderer, traits: TemplateTraits, variables: dict[str, Any]
    ) -> None:
        if len(lead := self.tokenizer.encode_part(traits.before_reasoning)) == 1:
            self.reasoning_lead_token = lead[0]
        if self.uses_harmony:
            renderer = HarmonyRenderer(renderer)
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


def _find_renderer(
    folder: Path, model_type: str, tokenizer: Tokenizer, override: str | None
) -> tuple[Renderer, TemplateTraits] | None:
    """Return what turns messages into a prompt, or None if the model has nothing for that."""
    hf_tokenizer = tokenizer.hf_tokenizer
    hf_tokenizer.chat_template = override or hf_tokenizer.chat_template
    if not hf_tokenizer.chat_template:
        encoding = ENCODINGS[model_type](folder) if model_type in ENCODINGS else None
        return (encoding, read_traits(encoding)) if encoding else None
    source = TEMPLATE_FILE if (folder / TEMPLATE_FILE).exists() else "tokenizer_config.json"
    if not isinstance(hf_tokenizer.chat_template, str | dict):
        raise ValueError(f"chat_template in {source} must be a text")
    template = JinjaRenderer(hf_tokenizer)
    try:
        return template, read_traits(template)
    except ValueError as error:
        raise ValueError(f"{'--chat-template' if override else source}, {error}") from None


def _check_harmony(tokenizer: Tokenizer, config: FrontendConfig) -> None:
    """A model that writes Harmony has no other way to reason or to call."""
    for token in (harmony.START, harmony.CHANNEL, harmony.MESSAGE, harmony.END):
        if tokenizer.added_token(token) is None:
            raise ValueError(f"Harmony, the format of gpt-oss, needs the token {token}")
    for flag, given, needed in (
        ("--tool-call-parser", config.tool_call_parser, "openai"),
        ("--reasoning-parser", config.reasoning_parser, HARMONY_PARSER),
    ):
        if given not in (None, needed):
            raise ValueError(f"this model writes Harmony, so {flag} can only be {needed}")


def _reasoning_markers(tokenizer: Tokenizer, parser: str | None) -> tuple[str, str] | None:
    """Return the tokens that start and end reasoning, or None if reasoning is not parsed."""
    if parser == "none":
        return None
    named = MISTRAL_MARKERS if parser == "mistral" else REASONING_MARKERS
    for markers in [named] if parser else [REASONING_MARKERS, MISTRAL_MARKERS]:
        if None not in map(tokenizer.added_token, markers):
            return markers
    if parser is not None:
        raise ValueError(f"--reasoning-parser needs the tokens {' and '.join(named)}")
    return None
