"""Request bodies. A parameter is honoured or refused, never ignored."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from lockstep.frontend.errors import ApiError

MOST_STOPS = 16
LONGEST_STOP = 256

# Not honoured yet, but accepted at the value that asks for nothing: many clients always send it.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "presence_penalty": (0, 0.0),
    "frequency_penalty": (0, 0.0),
    "repetition_penalty": (1, 1.0),
    "logit_bias": ({},),
    "top_k": (-1, 0),
    "min_p": (0, 0.0),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none",),
    "response_format": ({"type": "text"},),
    "store": (False,),
}

Stop = Annotated[str, Meta(min_length=1, max_length=LONGEST_STOP)]
Count = Annotated[int, Meta(ge=1)]


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None


class Parameters(Struct, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MOST_STOPS)] = []
    ignore_eos: bool = False
    return_token_ids: bool = False
    user: str | None = None  # A label for the caller's own records; it asks for nothing.

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class CompletionRequest(Parameters):
    prompt: str | list[Any]

    def single_prompt(self) -> str | list[int]:
        prompt = self.prompt
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, list) and any(type(token) is not int for token in prompt):
            raise ApiError(
                "`prompt` must be one text or one list of token ids; batches are not supported.",
                param="prompt",
            )
        if not prompt:
            raise ApiError("The prompt is empty.", code="invalid_prompt", param="prompt")
        return prompt


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Message(Struct, forbid_unknown_fields=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None
    # Clients send a reply back as they parsed it, with these left empty.
    refusal: None = None
    audio: None = None
    function_call: None = None
    annotations: tuple[()] | None = None
    tool_calls: tuple[()] | None = None

    def plain(self) -> dict[str, str]:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text} | ({"name": self.name} if self.name else {})


class ChatRequest(Parameters):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Count | None = None


Body = TypeVar("Body", bound=Parameters)


def parse(data: bytes, kind: type[Body]) -> Body:
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
    except RecursionError:
        raise ApiError("The JSON is nested too deeply.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(f"The body is not a valid JSON object: {error}") from None
    fields = {name: value for name, value in fields.items() if value is not None}
    for name, value in fields.items():
        # Types count: `logprobs: 0` asks for something, although 0 == False.
        neutral = any(type(value) is type(n) and value == n for n in NEUTRAL.get(name, ()))
        if not neutral and name not in kind.__struct_fields__:
            message = f"The parameter `{name}` is not supported."
            raise ApiError(message, code="unsupported_parameter", param=name)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        param = str(error).partition(" - at `$.")[2].removesuffix("`")
        raise ApiError(f"Invalid request: {error}", param=param or None) from None
