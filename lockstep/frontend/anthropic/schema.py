"""The body of POST /v1/messages and of POST /v1/messages/count_tokens."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from lockstep.frontend.protocol.options import (
    MAX_TOOLS,
    Effort,
    GenerationOptions,
    Json,
    NonNegative,
    Parameters,
    StopStrings,
    ToolName,
)


class Block(Struct):
    """One block of a message's content. Which of its fields count depends on its `type`."""

    type: Literal[
        "text",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "tool_reference",
        "document",
    ]
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: "str | list[Block] | None" = None
    is_error: bool | None = None
    tool_name: str | None = None
    title: str | None = None
    context: str | None = None
    source: Json | None = None


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class Tool(Struct):
    name: ToolName | None = None
    type: str | None = None  # Anything but "custom" is a tool that Anthropic defines.
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class ToolSelection(Parameters):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Parameters):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: NonNegative | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Parameters):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Parameters):
    effort: Effort | None = None
    format: OutputFormat | None = None


class Thread(Struct):
    """With "continue", `messages` holds only what follows a reply that the server has kept."""

    type: Literal["create", "continue"]


class MessagesRequest(GenerationOptions):
    messages: Annotated[list[Message], Meta(min_length=1)]
    system: str | list[Block] = []
    stop_sequences: StopStrings = []
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: ToolSelection | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # The older place of `output_config.format`.
    thread: Thread | None = None
    chat_template_kwargs: Json = {}

    # Whatever `context_management` allows, nothing is cleared, and too long an input is refused.
    without_effect = GenerationOptions.without_effect | {
        "context_management",
        "metadata",
        "cache_control",
        "inference_geo",
        "speed",
    }
    unsupported = GenerationOptions.unsupported | {
        "compaction": None,
        "container": None,
        "mcp_servers": [],
        "reasoning_effort": None,
        "thinking_token_budget": None,
    }
