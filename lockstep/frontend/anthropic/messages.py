"""POST /v1/messages: translates a request."""

import json
from functools import partial

from lockstep.frontend.anthropic import schema
from lockstep.frontend.anthropic.errors import THREAD_NOT_FOUND
from lockstep.frontend.anthropic.reply import MessageReply
from lockstep.frontend.errors import ApiError
from lockstep.frontend.protocol.endpoint import Endpoint, ParsedRequest, shared_options
from lockstep.frontend.protocol.parameters import ParameterParser, unsupported
from lockstep.frontend.protocol.request import (
    Conversation,
    GenerationRequest,
    JsonFormat,
    Message,
    Thinking,
    Tool,
    ToolCall,
    ToolChoice,
)

# Claude Code begins its system prompt with a block that is meant for Anthropic's servers. It
# changes from one request to the next, so with it no prefix could be cached.
BILLING_BLOCK = "x-anthropic-billing-header"


class MessagesEndpoint(Endpoint[schema.MessagesRequest]):
    body_type = schema.MessagesRequest
    id_prefix = "msg_"

    def __init__(self, parameters: ParameterParser) -> None:
        self._parameters = parameters

    def parse(self, body: schema.MessagesRequest) -> ParsedRequest:
        if body.max_tokens is None:
            raise ApiError("`max_tokens` is required.", param="max_tokens")
        output_format = (body.output_config and body.output_config.format) or body.output_format
        request = GenerationRequest(
            self.conversation(body),
            shared_options(body, stop=body.stop_sequences + body.stops),
            # In this protocol the answer ends at the end of the context, if that comes first.
            default_max_tokens=body.max_tokens,
            json_format=JsonFormat(output_format.schema, strict=True) if output_format else None,
        )
        return ParsedRequest(request, partial(MessageReply, body.max_tokens))

    def conversation(self, body: schema.MessagesRequest) -> Conversation:
        if body.thread and body.thread.type == "continue":
            advice = "This server keeps no threads. Send the whole conversation."
            raise ApiError(advice, 404, THREAD_NOT_FOUND, "thread")
        system = [b for b in _blocks(body.system) if not (b.text or "").startswith(BILLING_BLOCK)]
        messages = [Message("system", text)] if (text := _text(system)) else []
        for message in body.messages:
            _append(messages, message)
        last = messages[-1]
        continues = last.role == "assistant" and bool(last.content) and not last.tool_calls
        if last == Message("assistant") and len(messages) > 1:
            messages.pop()
        return Conversation(
            messages,
            self._tools(body.tools),
            _tool_choice(body.tool_choice),
            _thinking(body),
            body.chat_template_kwargs,
            continue_final_message=continues,
        )

    def _tools(self, given: list[schema.Tool]) -> list[Tool]:
        """Return the client's own tools. Those that Anthropic defines or runs are left out."""
        tools = []
        for tool in given:
            if tool.type not in (None, "custom"):
                self._parameters.ignore(f"tools.{tool.type}")
            elif tool.name is None:
                raise ApiError("A tool needs a `name`.", param="tools")
            else:
                tools.append(Tool(tool.name, tool.description, tool.input_schema, tool.strict))
        return tools


def _append(messages: list[Message], message: schema.Message) -> None:
    """Add a message. Its tool results become messages of their own, before its text."""
    blocks = _blocks(message.content)
    misplaced = "tool_result" if message.role == "assistant" else "tool_use"
    if any(block.type == misplaced for block in blocks):
        problem = f"A message of the role `{message.role}` cannot have a `{misplaced}` block."
        raise ApiError(problem, param="messages")
    if message.role == "assistant":
        if not messages or messages[-1].role != "assistant":  # Consecutive ones are one turn.
            messages.append(Message("assistant"))
        turn = messages[-1]
        turn.content += "".join(map(_block_text, blocks))
        thoughts = (block.thinking or "" for block in blocks)
        turn.reasoning = "".join([turn.reasoning or "", *thoughts]) or None
        turn.tool_calls += (
            ToolCall(block.id or "", block.name or "", json.dumps(block.input))
            for block in blocks
            if block.type == "tool_use"
        )
        return
    others = [block for block in blocks if block.type != "tool_result"]
    for result in (block for block in blocks if block.type == "tool_result"):
        text = ("Error: " if result.is_error else "") + _text(_blocks(result.content))
        messages.append(Message("tool", text, tool_call_id=result.tool_use_id))
    if others or not blocks:
        messages.append(Message(message.role, _text(others)))


def _blocks(content: str | list[schema.Block] | None) -> list[schema.Block]:
    return [schema.Block("text", content)] if isinstance(content, str) else content or []


def _text(blocks: list[schema.Block]) -> str:
    return "\n".join(map(_block_text, blocks))


def _block_text(block: schema.Block) -> str:
    if block.type != "document":
        return block.text or block.tool_name or ""
    source = block.source or {}
    if source.get("type") != "text":
        raise unsupported("messages", "A document that is not plain text")
    return "\n".join(filter(None, [block.title, block.context, str(source.get("data", ""))]))


def _tool_choice(choice: schema.ToolSelection | None) -> ToolChoice:
    if choice is None:
        return ToolChoice()
    if choice.type == "tool":
        return ToolChoice("required", [choice.name or ""], parallel=False)
    mode = "required" if choice.type == "any" else choice.type
    return ToolChoice(mode, None, parallel=not choice.disable_parallel_tool_use)


def _thinking(body: schema.MessagesRequest) -> Thinking:
    effort = body.output_config.effort if body.output_config else None
    if (options := body.thinking) is None:
        return Thinking.with_effort(effort)
    if options.type == "disabled":
        return Thinking(enabled=False)
    return Thinking(
        True, effort, max_tokens=options.budget_tokens, returned=options.display != "omitted"
    )
