"""The types of request bodies. Each parameter is either honoured or refused, never ignored."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MAX_CHOICES = 128
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_LISTED_TOKENS = 1024
MAX_TOOLS = 128

StopString = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
NonNegative = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[int, Meta(ge=1)]
NumLogprobs = Annotated[int, Meta(ge=0, le=20)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
TokenKey = Annotated[str, Meta(pattern=r"^[0-9]{1,9}\Z")]
ToolName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,128}\Z")]
Json = dict[str, Any]


class Strict(Struct, forbid_unknown_fields=True):
    """A base for the nested objects in which an unknown field is an error."""


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Strict):
    schema: Json
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # The schema is enforced whatever this says.


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Strict):
    """vLLM's options for structured output, of which a request may set one."""

    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None


class GenerationRequest(Struct, kw_only=True):
    """The parameters that chat and completion requests have in common."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Positive | None = None
    min_tokens: NonNegative = 0
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[dict[TokenKey, Bias], Meta(max_length=MAX_LISTED_TOKENS)] = {}
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOPS)] = []
    stop_token_ids: Annotated[list[NonNegative], Meta(max_length=MAX_LISTED_TOKENS)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: NumLogprobs | None = None
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
    guided_grammar: str | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    # These two are labels for the client's own records, and have no effect.
    user: str | None = None
    metadata: Json | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class CompletionRequest(GenerationRequest, kw_only=True):
    """The body of POST /v1/completions."""

    prompt: str | list[Any]
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    logprobs: NumLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True


class Function(Strict):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Strict):
    function: Function
    type: Literal["function"] = "function"


class FunctionCall(Struct):
    name: str
    arguments: str = "{}"


class ToolCall(Struct):
    """A call in an earlier message, or the tool that `tool_choice` names."""

    function: FunctionCall
    id: str = ""
    type: Literal["function"] = "function"


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    # These are accepted because clients send an earlier response's message back unchanged.
    parsed: Any = None
    refusal: None = None
    audio: None = None
    function_call: None = None
    annotations: tuple[()] | None = None


class ChatRequest(GenerationRequest):
    """The body of POST /v1/chat/completions."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | ToolCall = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    thinking_token_budget: NonNegative | None = None
    min_thinking_tokens: NonNegative = 0


class TokenizeRequest(Struct):
    """The body of POST /tokenize, which has either a `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    return_token_strs: bool = False


class DetokenizeRequest(Struct):
    """The body of POST /detokenize."""

    tokens: list[NonNegative]
    model: str | None = None
