"""Renders a chat request's prompt, and reads its options for tools and reasoning."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from lockstep.frontend.errors import ApiError
from lockstep.frontend.grammar.build import check_grammar_size, literal
from lockstep.frontend.http.body import parse_json_object
from lockstep.frontend.openai.schema import ChatRequest, Message, TokenizeRequest, ToolCall
from lockstep.frontend.served_model import ServedModel
from lockstep.frontend.tools.base import Call, Schemas
from lockstep.frontend.tools.parser import ToolCallParser
from scheduler.reasoning import ReasoningParams, ReasoningStage

NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
# A template that starts or ends the reasoning does so at the very end of the prompt, apart from
# white space. So only this many of the last tokens are searched.
MARKER_SEARCH_TOKENS = 3


async def chat_prompt(body: ChatRequest | TokenizeRequest, model: ServedModel) -> list[int]:
    """Render the messages with the model's chat template, and return the token ids."""
    messages = body.messages or []
    tools = [_without_nulls(msgspec.to_builtins(tool)) for tool in body.tools]
    return await model.tokenizer.encode_chat(
        size=len(msgspec.json.encode([messages, tools, body.chat_template_kwargs])),
        variables=body.chat_template_kwargs,
        conversation=[_template_message(message, model) for message in messages],
        tools=tools or None,
        add_generation_prompt=body.add_generation_prompt and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
    )


def prepare_tools(
    body: ChatRequest, model: ServedModel
) -> tuple[Callable[[], ToolCallParser] | None, str | None]:
    """Return a factory for each choice's tool-call parser, and a grammar that forces a call.

    The factory is None if no tool may be called, and the grammar is None unless one must be.
    """
    schemas: Schemas = {t.function.name: t.function.parameters or NO_ARGUMENTS for t in body.tools}
    if len(schemas) < len(body.tools):
        raise ApiError("Two tools have the same name.", param="tools")
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if choice == "none" or (choice == "auto" and not schemas):
        return None, None
    if isinstance(choice, ToolCall):
        name = choice.function.name
        schemas, parallel = {name: schemas[name]} if name in schemas else {}, False
    if not schemas:
        raise ApiError("`tool_choice` asks for a tool that is not in `tools`.", param="tool_choice")
    new_parser = partial(ToolCallParser, model.tool_format, schemas, parallel)
    if choice == "auto":
        return new_parser, None

    def token_rule(text: str) -> str:
        """Return the Lark expression for `text`, as one token if the tokenizer has it."""
        added = model.tokenizer.added_token(text)
        return literal(text) if added is None else f"<[{added}]>"

    objects = {name: schema | {"type": "object"} for name, schema in schemas.items()}
    return new_parser, check_grammar_size(model.tool_format.grammar(objects, parallel, token_rule))


def reasoning_params(
    body: ChatRequest, prompt: list[int], model: ServedModel, has_grammar: bool
) -> ReasoningParams | None:
    """Return the request's reasoning settings, or None if the model does not reason."""
    min_tokens, max_tokens = body.min_thinking_tokens, body.thinking_token_budget
    if model.reasoning_tokens is None:
        if min_tokens or max_tokens is not None:
            raise ApiError("This model does not think, so it takes no thinking budget.")
        return None
    if max_tokens is not None and min_tokens > max_tokens:
        raise ApiError(
            f"min_thinking_tokens ({min_tokens}) is over thinking_token_budget ({max_tokens})."
        )
    start_token, end_token = model.reasoning_tokens
    stages = {start_token: ReasoningStage.THINKING, end_token: ReasoningStage.ANSWERING}
    found = (stages[token] for token in reversed(prompt[-MARKER_SEARCH_TOKENS:]) if token in stages)
    return ReasoningParams(
        start_token=start_token,
        end_token=end_token,
        initial_stage=next(found, ReasoningStage.BEFORE),
        min_tokens=min_tokens,
        max_tokens=max_tokens,
        only_as_first_token=has_grammar,
    )


def _template_message(message: Message, model: ServedModel) -> dict[str, Any]:
    """Convert a message to the dictionary that chat templates expect."""
    content = message.content
    if content is None and message.role != "assistant":
        raise ApiError(f"A {message.role} message needs `content`.", param="messages")
    text = "\n".join(part.text for part in content) if isinstance(content, list) else content or ""
    fields: dict[str, Any] = {
        "role": "system" if message.role == "developer" else message.role,
        "content": text,
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning or message.reasoning_content,
    }
    if message.tool_calls:
        calls = [_parse_call(call) for call in message.tool_calls]
        if model.tokenizer.template_renders_tool_calls:
            fields["tool_calls"] = [
                {"id": original.id, "type": "function", "function": call._asdict()}
                for original, call in zip(message.tool_calls, calls, strict=True)
            ]
        else:
            fields["content"] += model.tool_format.render(calls)
    return {key: value for key, value in fields.items() if value is not None}


def _parse_call(call: ToolCall) -> Call:
    name, arguments = call.function.name, call.function.arguments or "{}"
    return Call(name, parse_json_object(arguments, f"The `arguments` of a call to {name}"))


def _without_nulls(tool: dict[str, Any]) -> dict[str, Any]:
    function = {key: value for key, value in tool["function"].items() if value is not None}
    return {"type": tool["type"], "function": function}
