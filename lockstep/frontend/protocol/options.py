"""The request parameters that every protocol takes, under vLLM's names, and their limits."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

MAX_CHOICES = 128
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_LISTED_TOKENS = 1024
MAX_ALLOWED_TOKENS = 2**18
MAX_TOOLS = 128

ShortText = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
StopStrings = Annotated[list[ShortText], Meta(max_length=MAX_STOPS)]
NonNegative = Annotated[int, Meta(ge=0, lt=2**31)]
TokenRun = Annotated[list[NonNegative], Meta(min_length=1)]
Positive = Annotated[int, Meta(ge=1)]
LimitOrMinusOne = Annotated[int, Meta(ge=-1, lt=2**31)]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
TokenKey = Annotated[str, Meta(pattern=r"^[0-9]{1,9}\Z")]
ToolName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,128}\Z")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Json = dict[str, Any]


class Parameters(Struct):
    """An object of a request whose keys are parameters. `ParameterParser` handles unknown ones."""

    # Known parameters that cannot change the answer. They are accepted without a word.
    without_effect: ClassVar[frozenset[str]] = frozenset()
    # Known parameters that would change the answer, and are not implemented. Each is refused
    # unless it has the value here, which asks for nothing.
    unsupported: ClassVar[Json] = {}
    # Other servers' names for parameters, each with the name that it has here.
    other_names: ClassVar[dict[str, str]] = {}


class StructuredOutputs(Parameters):
    """vLLM's options for structured output. A request may set one of the first five."""

    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool | None = None

    without_effect = frozenset({"disable_fallback"})
    unsupported: ClassVar[Json] = {
        "structural_tag": None,
        "whitespace_pattern": None,
        "disable_additional_properties": False,
    }


class GenerationOptions(Parameters, kw_only=True):
    """How tokens are chosen, and where the answer ends."""

    model: str | None = None
    stream: bool = False
    max_tokens: Positive | None = None
    min_tokens: NonNegative = 0
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: LimitOrMinusOne = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: Int64 | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[dict[TokenKey, Bias], Meta(max_length=MAX_LISTED_TOKENS)] = {}
    bad_words: Annotated[list[ShortText], Meta(max_length=MAX_LISTED_TOKENS)] = []
    bad_words_ids: Annotated[list[TokenRun], Meta(max_length=MAX_LISTED_TOKENS)] = []
    allowed_token_ids: (
        Annotated[list[NonNegative], Meta(min_length=1, max_length=MAX_ALLOWED_TOKENS)] | None
    ) = None
    stop: ShortText | StopStrings = []
    stop_token_ids: Annotated[list[NonNegative], Meta(max_length=MAX_LISTED_TOKENS)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: LimitOrMinusOne | None = None
    truncation_side: Literal["left", "right"] = "left"
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
    guided_grammar: str | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    priority: Int64 = 0

    without_effect = frozenset(
        {"service_tier", "request_id", "guided_decoding_backend", "stream_interval"}
    )
    unsupported: ClassVar[Json] = {
        # OpenAI's and vLLM's.
        "n": 1,
        "best_of": 1,
        "echo": False,
        "suffix": "",
        "logprobs": False,
        "top_logprobs": 0,
        "prompt_logprobs": None,
        "logprob_token_ids": [],
        "return_token_ids": False,
        "return_tokens_as_token_ids": False,
        "use_beam_search": False,
        "length_penalty": 1,
        "repetition_detection": None,
        "logits_processors": [],
        "prompt_embeds": None,
        "chat_template": None,
        "add_special_tokens": False,
        "response_format": {"type": "text"},
        "structural_tag": None,
        "guided_whitespace_pattern": None,
        "moderation": None,
        "receipt": False,  # Only a choice has one.
        # The names by which SGLang and llama.cpp constrain an answer.
        "json_schema": None,
        "regex": "",
        "ebnf": "",
        "grammar": "",
        "stop_regex": None,
        # Those of transformers, TGI, SGLang, llama.cpp, Ollama and the hosted APIs.
        **dict.fromkeys(
            (
                "max_length", "sequence_bias", "suppress_tokens", "begin_suppress_tokens",
                "custom_logit_processor", "lora_path", "lora", "adapter_id", "sampling_params",
                "parameters", "generation_config", "extra_body", "options", "system", "thinking",
                "reasoning", "enable_thinking", "thinking_budget",
            )
        ),
        **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "num_beams", "num_return_sequences"), 1),
        **dict.fromkeys(
            (
                "top_a", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha",
                "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "min_length",
            ),
            0,
        ),
        "do_sample": True,
    }  # fmt: skip
    other_names: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("max_new_tokens", "max_output_tokens", "n_predict"), "max_tokens"),
        **dict.fromkeys(("stop_sequences", "stop_strings"), "stop"),
        "min_new_tokens": "min_tokens",
        "repeat_penalty": "repetition_penalty",
        "random_seed": "seed",
    }

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop
