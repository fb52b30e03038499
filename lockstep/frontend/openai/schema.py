"""The bodies of chat and text completions, and of /tokenize and /detokenize."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from lockstep.frontend.protocol.options import (
    MAX_CHOICES,
    MAX_TOOLS,
    Effort,
    GenerationOptions,
    Json,
    LimitOrMinusOne,
    NonNegative,
    Parameters,
    Positive,
    ToolName,
)

NumLogprobs = Annotated[int, Meta(ge=0, le=20)]
# These are labels for the client's records, or hints that no served model has a use for.
OPENAI_HINTS = frozenset(
    {
        "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "safety_identifier",
        "store", "verbosity", "prediction",
    }
)  # fmt: skip


class StreamOptions(Parameters):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None

    without_effect = frozenset({"include_obfuscation"})


class NamedSchema(Parameters):
    schema: Json
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Parameters):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class ChoicesRequest(GenerationOptions, kw_only=True):
    """The parameters that chat and text completions have in common."""

    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    prompt_logprobs: NumLogprobs | None = None
    return_token_ids: bool = False
    receipt: bool = False
    routed_experts_prompt_start: NonNegative = 0
    response_format: ResponseFormat | None = None
    # These two are labels for the client's own records, and have no effect.
    user: str | None = None
    metadata: Json | None = None

    without_effect = GenerationOptions.without_effect | OPENAI_HINTS
    unsupported = GenerationOptions.unsupported | {
        "modalities": ["text"],
        "audio": None,
        "functions": [],
        "function_call": "none",
        "web_search_options": None,
        "tools": [],
    }


class CompletionRequest(ChoicesRequest, kw_only=True):
    """The body of POST /v1/completions."""

    prompt: str | list[Any]
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    logprobs: NumLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True

    unsupported = ChoicesRequest.unsupported | {"max_completion_tokens": None}


class Function(Struct):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class FunctionCall(Struct):
    name: str
    arguments: str | Json | None = "{}"


class ToolCall(Struct):
    """A call in an earlier message."""

    function: FunctionCall
    id: str | None = ""
    type: Literal["function"] | None = "function"


class AllowedTools(Struct):
    tools: list[Tool]
    mode: Literal["auto", "required"] = "auto"


class ToolSelection(Struct):
    """The one tool that `tool_choice` names, or the several that it allows."""

    type: Literal["function", "allowed_tools"] = "function"
    function: FunctionCall | None = None
    allowed_tools: AllowedTools | None = None


class TextPart(Struct):
    type: Literal["text", "input_text", "output_text", "refusal", "thinking"]
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | str] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    function_call: Json | None = None


Messages = Annotated[list[Message], Meta(min_length=1)]
Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]


class ChatRequest(ChoicesRequest):
    """The body of POST /v1/chat/completions."""

    messages: Messages
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | ToolSelection = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    documents: list[Json] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    thinking_token_budget: LimitOrMinusOne | None = None
    min_thinking_tokens: NonNegative = 0


class TokenizeRequest(Parameters):
    """The body of POST /tokenize, which has either a `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    tools: Tools = []
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    return_token_strs: bool = False

    unsupported = GenerationOptions.unsupported
    without_effect = frozenset({"store", "include_stop_str_in_output"})


class DetokenizeRequest(Parameters):
    """The body of POST /detokenize."""

    tokens: list[NonNegative]
    model: str | None = None

    unsupported = TokenizeRequest.unsupported
    without_effect = TokenizeRequest.without_effect
