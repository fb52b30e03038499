"""Request bodies. A parameter is honoured or refused, never ignored."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MAX_CHOICES = 128
MAX_STOPS = 16
LONGEST_STOP = 256
MAX_LISTED_TOKENS = 1024
MAX_TOOLS = 128

Stop = Annotated[str, Meta(min_length=1, max_length=LONGEST_STOP)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[int, Meta(ge=1)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
TokenKey = Annotated[str, Meta(pattern=r"^[0-9]{1,9}\Z")]
Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,128}\Z")]
Json = dict[str, Any]


class Strict(Struct, forbid_unknown_fields=True):
    pass


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Strict):
    schema: Json
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # The schema is always enforced.


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Strict):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None


class Parameters(Struct, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Positive | None = None
    min_tokens: Count = 0
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[dict[TokenKey, Bias], Meta(max_length=MAX_LISTED_TOKENS)] = {}
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = []
    stop_token_ids: Annotated[list[Count], Meta(max_length=MAX_LISTED_TOKENS)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
    guided_grammar: str | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    # Labels for the caller's own records. They ask for nothing.
    user: str | None = None
    metadata: Json | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class CompletionRequest(Parameters, kw_only=True):
    prompt: str | list[Any]
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    logprobs: Alternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True


class Function(Strict):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Strict):
    function: Function
    type: Literal["function"] = "function"


class Called(Struct):
    name: str
    arguments: str = "{}"


class ToolCall(Struct):
    function: Called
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
    # Clients send a reply back as they parsed it.
    parsed: Any = None
    refusal: None = None
    audio: None = None
    function_call: None = None
    annotations: tuple[()] | None = None


class ChatRequest(Parameters):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | ToolCall = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    thinking_token_budget: Count | None = None
    min_thinking_tokens: Count = 0


class TokenizeRequest(Struct):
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
    tokens: list[Count]
    model: str | None = None
