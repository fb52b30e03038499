"""The body of POST /v1/responses."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from lockstep.frontend.openai.schema import OPENAI_HINTS
from lockstep.frontend.protocol.options import (
    MAX_TOOLS,
    Effort,
    GenerationOptions,
    Json,
    Parameters,
    Positive,
    ToolName,
)

MetadataText = Annotated[str, Meta(max_length=512)]


class Part(Struct, omit_defaults=True):
    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str | None = None
    refusal: str | None = None


class Item(Struct, omit_defaults=True):
    """One item of the input. Which of its fields count depends on its `type`."""

    type: (
        Literal[
            "message",
            "reasoning",
            "function_call",
            "function_call_output",
            "custom_tool_call",
            "custom_tool_call_output",
            "item_reference",
        ]
        | None
    ) = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[Part] | None = None


class Tool(Struct, kw_only=True, omit_defaults=True):
    """A function, a custom tool, a namespace of those, or a tool that OpenAI's servers run."""

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    tools: "list[Tool] | None" = None


class ToolSelection(Struct, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[Tool] | None = None


class TextFormat(Parameters, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    name: MetadataText | None = None
    description: str | None = None
    strict: bool | None = None


class TextOptions(Parameters):
    format: TextFormat | None = None

    without_effect = frozenset({"verbosity"})


class ReasoningOptions(Parameters):
    effort: Effort | None = None

    # The reasoning itself is returned, so there is no call for a summary.
    without_effect = frozenset({"summary", "generate_summary", "context"})


class ResponsesRequest(GenerationOptions):
    input: str | list[Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Positive | None = None
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | ToolSelection = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] = []
    metadata: Annotated[dict[MetadataText, MetadataText], Meta(max_length=16)] = {}
    chat_template_kwargs: Json = {}

    # Whatever `truncation` says, an input that does not fit is refused. `max_tool_calls` counts
    # only calls to tools that the server runs.
    without_effect = (
        GenerationOptions.without_effect
        | OPENAI_HINTS
        | {"user", "stream_options", "truncation", "max_tool_calls", "client_metadata"}
    )
    unsupported = GenerationOptions.unsupported | {
        "background": False,
        "conversation": None,
        "prompt": None,
        "context_management": [],
        "messages": None,
        "reasoning_effort": None,
        "thinking_token_budget": None,
        "max_completion_tokens": None,
    }
