"""A chat request's prompt, and what it asks of tools and thinking."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from lockstep.frontend.errors import ApiError
from lockstep.frontend.grammar.build import checked, literal
from lockstep.frontend.http.body import read_object
from lockstep.frontend.openai.schema import ChatRequest, Message, TokenizeRequest, ToolCall
from lockstep.frontend.served_model import Profile
from lockstep.frontend.tools.base import Call, Schemas
from lockstep.frontend.tools.parser import CallReader
from scheduler.reasoning import ReasoningParams, ReasoningStage

NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
# A template opens or closes thinking at the prompt's very end, give or take white space.
MARKER_REACH = 3


async def chat_prompt(body: ChatRequest | TokenizeRequest, profile: Profile) -> list[int]:
    messages = body.messages or []
    tools = [_without_nulls(msgspec.to_builtins(tool)) for tool in body.tools]
    return await profile.tokenizer.encode_chat(
        len(msgspec.json.encode([messages, tools, body.chat_template_kwargs])),
        body.chat_template_kwargs,
        conversation=[_for_template(message, profile) for message in messages],
        tools=tools or None,
        add_generation_prompt=body.add_generation_prompt and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
    )


def tool_use(
    body: ChatRequest, profile: Profile
) -> tuple[Callable[[], CallReader] | None, str | None]:
    """What makes each choice's reader, and the grammar of a call that is required."""
    schemas: Schemas = {t.function.name: t.function.parameters or NO_ARGUMENTS for t in body.tools}
    if len(schemas) < len(body.tools):
        raise ApiError("Two tools have the same name.", param="tools")
    choice, several = body.tool_choice, body.parallel_tool_calls
    if choice == "none" or (choice == "auto" and not schemas):
        return None, None
    if isinstance(choice, ToolCall):
        name = choice.function.name
        schemas, several = {name: schemas[name]} if name in schemas else {}, False
    if not schemas:
        raise ApiError("`tool_choice` asks for a tool that is not in `tools`.", param="tool_choice")
    reader = partial(CallReader, profile.tool_format, schemas, several)
    if choice == "auto":
        return reader, None

    def token(text: str) -> str:
        added = profile.tokenizer.added_token(text)
        return literal(text) if added is None else f"<[{added}]>"

    objects = {name: schema | {"type": "object"} for name, schema in schemas.items()}
    return reader, checked(profile.tool_format.grammar(objects, several, token))


def thinking(
    body: ChatRequest, prompt: list[int], profile: Profile, constrained: bool
) -> ReasoningParams | None:
    floor, ceiling = body.min_thinking_tokens, body.thinking_token_budget
    if profile.thinking_markers is None:
        if floor or ceiling is not None:
            raise ApiError("This model does not think, so it takes no thinking budget.")
        return None
    if ceiling is not None and floor > ceiling:
        raise ApiError(f"min_thinking_tokens ({floor}) is over thinking_token_budget ({ceiling}).")
    opener, closer = profile.thinking_markers
    stages = {opener: ReasoningStage.THINKING, closer: ReasoningStage.ANSWERING}
    found = (stages[token] for token in reversed(prompt[-MARKER_REACH:]) if token in stages)
    return ReasoningParams(
        opener, closer, next(found, ReasoningStage.BEFORE), floor, ceiling, constrained
    )


def _for_template(message: Message, profile: Profile) -> dict[str, Any]:
    content = message.content
    if content is None and message.role != "assistant":
        raise ApiError(f"A {message.role} message needs `content`.", param="messages")
    text = "\n".join(part.text for part in content) if isinstance(content, list) else content or ""
    plain: dict[str, Any] = {
        "role": "system" if message.role == "developer" else message.role,
        "content": text,
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning or message.reasoning_content,
    }
    if message.tool_calls:
        calls = [
            Call(f.name, read_object(f.arguments or "{}", f"The `arguments` of a call to {f.name}"))
            for f in (call.function for call in message.tool_calls)
        ]
        if profile.tokenizer.template_knows_calls:
            plain["tool_calls"] = [
                {"id": made.id, "type": "function", "function": call._asdict()}
                for made, call in zip(message.tool_calls, calls, strict=True)
            ]
        else:
            plain["content"] += profile.tool_format.write(calls)
    return {key: value for key, value in plain.items() if value is not None}


def _without_nulls(tool: dict[str, Any]) -> dict[str, Any]:
    function = {key: value for key, value in tool["function"].items() if value is not None}
    return {"type": tool["type"], "function": function}
