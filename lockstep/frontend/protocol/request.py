"""The neutral request, into which each protocol translates its own."""

from typing import Literal

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from lockstep.frontend.protocol.options import Effort, GenerationOptions, Json


class ToolCall(Struct):
    """A call in an earlier turn."""

    id: str
    name: str
    arguments: str  # JSON, as the client sent it. It may be cut off or malformed.


class Message(Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    name: str | None = None


class Tool(Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    # For a tool that takes free text: the one parameter in which the model is asked to write it.
    text_key: str | None = None

    @property
    def function(self) -> Json:
        """The tool as a chat template takes it."""
        return dict(to_builtins(replace(self, text_key=None)))


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required"] = "auto"
    names: list[str] | None = None  # The tools that may be called. None allows all.
    parallel: bool = True


class Thinking(Struct, frozen=True):
    """What a request asks of the model's reasoning. None leaves a choice to the chat template."""

    enabled: bool | None = None
    effort: Effort | None = None
    min_tokens: int = 0
    max_tokens: int | None = None
    returned: bool = True  # Whether the reply includes the reasoning.

    @classmethod
    def with_effort(cls, effort: Effort | None) -> "Thinking":
        return cls(None if effort is None else effort != "none", effort)


class Conversation(Struct):
    """What the chat template turns into a prompt."""

    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    template_variables: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class Prompts(Struct):
    """Texts or token ids, each of which is continued as it is."""

    items: list[str | list[int]]
    add_special_tokens: bool = True


class JsonFormat(Struct):
    """The answer is to be JSON that fits a schema."""

    schema: Json
    strict: bool = False  # Whether a keyword that cannot be enforced is refused.


REST_OF_CONTEXT = 2**31  # As a `default_max_tokens`.


class GenerationRequest(Struct):
    input: Conversation | Prompts
    options: GenerationOptions
    # A limit that the client gave must fit the context. 0 asks for no answer at all.
    max_tokens: int | None = None
    # This applies without `max_tokens`, and is cut to fit. None is the checkpoint's default.
    default_max_tokens: int | None = None
    json_format: JsonFormat | None = None
    n: int = 1  # How many choices each prompt gets.
    # How many alternatives to report beside each token. None reports no log-probabilities.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    receipt: bool = False
