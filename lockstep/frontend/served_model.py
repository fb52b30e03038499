"""What the front end knows about the model: its tokenizer, defaults and output formats."""

from collections.abc import Callable
from pathlib import Path

import structlog

from lockstep.config import FrontendConfig
from lockstep.frontend.checkpoint_files import read_json
from lockstep.frontend.end_tokens import DeclaredEnds
from lockstep.frontend.errors import ApiError
from lockstep.frontend.generation_defaults import GenerationDefaults
from lockstep.frontend.harmony.renderer import HarmonyRenderer
from lockstep.frontend.text.chat_template import ChatTemplate
from lockstep.frontend.text.deepseek_v4 import DeepSeekV4Renderer
from lockstep.frontend.text.deepseek_v32 import DeepSeekV32Renderer
from lockstep.frontend.text.renderers import JinjaRenderer, Renderer
from lockstep.frontend.text.template_traits import TemplateTraits, read_traits
from lockstep.frontend.text.think_tags import END_THINK, THINK
from lockstep.frontend.text.tokenizer import Tokenizer
from lockstep.frontend.text.tokenizer_files import TEMPLATE_FILE
from lockstep.frontend.tools import COMMON_TOOL_FORMAT, DEFAULT_TOOL_FORMATS, TOOL_FORMATS, harmony
from lockstep.frontend.tools.hunyuan import SUFFIXED_TAG
from lockstep.ranks.model_record import TextDigests, digest

log = structlog.get_logger()

MISTRAL_MARKERS = "[THINK]", "[/THINK]"
HARMONY_PARSER, INLINE_PARSER = "openai_gptoss", "minimax_m2_append_think"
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
        self.config = config
        self.defaults = GenerationDefaults.read(generation_config, config)
        self.tokenizer = tokenizer = Tokenizer(folder)
        self.sentence_end_tokens = (
            tokenizer.sentence_end_tokens() if config.content_loop_watchdog else None
        )

        model_type = model_config["model_type"]
        template = _find_renderer(folder, model_type, tokenizer, config)
        family_format = TOOL_FORMATS[DEFAULT_TOOL_FORMATS.get(model_type, COMMON_TOOL_FORMAT)]
        own_format = (template and template[1].tool_format) or family_format
        self.tool_format = TOOL_FORMATS.get(config.tool_call_parser or "", own_format)
        end_tokens = own_format.end_tokens + self.tool_format.end_tokens
        self.eos_tokens = declared_ends.with_tokenizer(tokenizer, end_tokens)

        parser = config.reasoning_parser
        is_named = config.tool_call_parser == "openai" or parser == HARMONY_PARSER
        has_channels = tokenizer.added_token(harmony.CHANNEL) is not None
        self.uses_harmony = is_named or (has_channels and own_format is TOOL_FORMATS["openai"])
        self.reasoning_markers: tuple[str, str] | None
        suffix = _tag_suffix(tokenizer)
        self._think_tags = f"<think{suffix}>", f"</think{suffix}>"
        if self.uses_harmony:
            _check_harmony(tokenizer, config)
            self.tool_format = TOOL_FORMATS["openai"]
            self.reasoning_markers = harmony.MESSAGE, harmony.END
        else:
            self.reasoning_markers = _reasoning_markers(tokenizer, parser, self._think_tags)
        formats = [name for name, each in TOOL_FORMATS.items() if each is self.tool_format]
        self.tool_format = self.tool_format.with_suffix(suffix)

        has_tags = parser != "none" and bool(parser or (template and template[0].reads(END_THINK)))
        # Whether reasoning stands between tags that are not tokens.
        self.reasons_in_text = has_tags and not self.reasoning_markers
        self.reasons_in_answer = parser == INLINE_PARSER

        self.reasoning_lead_token: int | None = None
        self._chat: ChatTemplate | None = None
        if template:
            self._use_template(*template)
        self.digests = TextDigests(
            tokenizer=digest([tokenizer.source.decode(), tokenizer.named_tokens]),
            template=digest(template and template[0].source),
            settings=digest(
                [
                    self.defaults,
                    sorted(self.eos_tokens),
                    formats,
                    [getattr(config, name) for name in config.changes_answers],
                ]
            ),
        )

    @property
    def chat(self) -> ChatTemplate:
        if self._chat is None:
            raise ApiError(
                "This model has no chat template. Use /v1/completions, or give it one with "
                "--chat-template."
            )
        return self._chat

    def _use_template(self, renderer: Renderer, traits: TemplateTraits) -> None:
        config = self.config
        if len(lead := self.tokenizer.encode_part(traits.before_reasoning)) == 1:
            self.reasoning_lead_token = lead[0]
        own_markers = (*self._think_tags, *MISTRAL_MARKERS, *self.tool_format.special_tokens)
        if self.uses_harmony:  # Its tokens stand between an assistant's messages, never in one.
            renderer, own_markers = HarmonyRenderer(renderer), ()
            traits = read_traits(renderer)
        elif traits.arguments_as and not (traits.tool_format or config.tool_call_parser):
            log.warning(
                "the chat template writes tool calls in an unknown format, so the model's calls "
                "may stay in `content`: name the format with --tool-call-parser"
            )
        self._chat = ChatTemplate(
            renderer,
            traits,
            self.tool_format,
            config.default_chat_template_kwargs,
            self.tokenizer.control_tokens,
            own_markers,
        )


def _find_renderer(
    folder: Path, model_type: str, tokenizer: Tokenizer, config: FrontendConfig
) -> tuple[Renderer, TemplateTraits] | None:
    """Return what turns messages into a prompt, or None if the model has nothing for that."""
    override = config.chat_template
    templates = {"default": override} if override else tokenizer.templates
    if not templates or config.tokenizer_mode in ENCODINGS:
        new_encoding = ENCODINGS.get(config.tokenizer_mode) or ENCODINGS.get(model_type)
        encoding = new_encoding(folder) if new_encoding else None
        return (encoding, read_traits(encoding)) if encoding else None
    source = TEMPLATE_FILE if (folder / TEMPLATE_FILE).exists() else "tokenizer_config.json"
    template = JinjaRenderer(templates, tokenizer.named_tokens)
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


def _tag_suffix(tokenizer: Tokenizer) -> str:
    """Return what ends the names of the tokenizer's tags, as in Hunyuan's <think:opensource>."""
    if tokenizer.added_token(THINK) is not None:
        return ""
    tags = map(SUFFIXED_TAG.fullmatch, tokenizer.added_tokens.values())
    return next((tag[2] for tag in tags if tag), "")


def _reasoning_markers(
    tokenizer: Tokenizer, parser: str | None, think_tags: tuple[str, str]
) -> tuple[str, str] | None:
    """Return the tokens that start and end reasoning, or None if no tokens do."""
    if parser == "none":
        return None
    named = MISTRAL_MARKERS if parser == "mistral" else think_tags
    for markers in [named] if parser else [think_tags, MISTRAL_MARKERS]:
        if None not in map(tokenizer.added_token, markers):
            return markers
    if parser == "mistral":
        raise ValueError(f"--reasoning-parser needs the tokens {' and '.join(named)}")
    return None
