"""POST /v1/chat/completions."""

import json
import uuid
from collections import Counter
from functools import partial

from msgspec.structs import replace

from lockstep.frontend.errors import ApiError
from lockstep.frontend.generation import Generation
from lockstep.frontend.openai import logprobs, schema
from lockstep.frontend.openai.choices import ChoicesReply, ReplyOptions, json_format, merge
from lockstep.frontend.protocol.endpoint import Endpoint, ParsedRequest, shared_options
from lockstep.frontend.protocol.events import CallArguments, CallStart, Delta
from lockstep.frontend.protocol.options import Json
from lockstep.frontend.protocol.parameters import unsupported
from lockstep.frontend.protocol.request import (
    Conversation,
    GenerationRequest,
    Message,
    Thinking,
    Tool,
    ToolCall,
    ToolChoice,
)


class ChatEndpoint(Endpoint[schema.ChatRequest]):
    body_type = schema.ChatRequest
    id_prefix = "chatcmpl-"

    def __init__(self, can_think: bool) -> None:
        self._can_think = can_think

    def parse(self, body: schema.ChatRequest) -> ParsedRequest:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
        chat = replace(
            conversation(body), tool_choice=_tool_choice(body), thinking=self._thinking(body)
        )
        if body.documents is not None:
            chat.template_variables = {"documents": body.documents} | chat.template_variables
        request = GenerationRequest(
            chat,
            shared_options(body),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            json_format=json_format(body),
            n=body.n,
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=body.prompt_logprobs,
            receipt=body.receipt,
        )
        return ParsedRequest(request, partial(ChatReply, ReplyOptions.of(body)))

    def _thinking(self, body: schema.ChatRequest) -> Thinking:
        budget = None if body.thinking_token_budget == -1 else body.thinking_token_budget
        if not self._can_think and (body.min_thinking_tokens or budget is not None):
            raise ApiError("This model does not think, so it takes no thinking budget.")
        return replace(
            Thinking.with_effort(body.reasoning_effort),
            min_tokens=body.min_thinking_tokens,
            max_tokens=budget,
            returned=body.include_reasoning,
        )


def conversation(body: schema.ChatRequest | schema.TokenizeRequest) -> Conversation:
    functions = (tool.function for tool in body.tools)
    return Conversation(
        messages=[_message(message) for message in body.messages or ()],
        tools=[
            Tool(each.name, each.description, each.parameters, each.strict) for each in functions
        ],
        template_variables=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )


def _message(message: schema.Message) -> Message:
    content, reasoning = message.content, message.reasoning or message.reasoning_content
    if content is None and message.role not in ("assistant", "tool"):
        raise ApiError(f"A {message.role} message needs `content`.", param="messages")
    if isinstance(content, list):
        parts = [schema.TextPart("text", p) if isinstance(p, str) else p for p in content]
        reasoning = reasoning or "".join(part.thinking or "" for part in parts) or None
        content = "\n".join(p.text or p.refusal or "" for p in parts if p.type != "thinking")
    if message.function_call:
        raise unsupported("messages", "A message's `function_call`, which `tool_calls` replaces,")
    return Message(
        role="system" if message.role == "developer" else message.role,
        content="\n".join(filter(None, dict.fromkeys([content, message.refusal]))),
        reasoning=reasoning,
        tool_calls=[_call(call) for call in message.tool_calls or ()],
        tool_call_id=message.tool_call_id,
        name=message.name,
    )


def _call(call: schema.ToolCall) -> ToolCall:
    arguments = call.function.arguments
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(call.id or "", call.function.name, text)


def _tool_choice(body: schema.ChatRequest) -> ToolChoice:
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, str):
        return ToolChoice(choice, None, parallel)
    if choice.type == "function" and choice.function:
        return ToolChoice("required", [choice.function.name], parallel=False)
    if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        return ToolChoice(allowed.mode, [tool.function.name for tool in allowed.tools], parallel)
    raise ApiError(f"This `tool_choice` needs `{choice.type}`.", param="tool_choice")


class ChatReply(ChoicesReply):
    chunk_object = "chat.completion.chunk"

    def __init__(self, options: ReplyOptions, generation: Generation) -> None:
        super().__init__(options, generation)
        self._num_calls: Counter[int] = Counter()

    def start(self) -> list[Json]:
        """OpenAI's client fails unless it first sees the choices in the order of their indexes."""
        indexes = range(len(self.generation.choices))
        chunks = [chunk for index in indexes for chunk in self.add(Delta(index, first=False))]
        for chunk in chunks:
            chunk["choices"][0]["delta"]["role"] = "assistant"
        if self._options.token_ids:
            chunks[0]["prompt_token_ids"] = self.generation.choices[0].request.prompt
        return chunks

    def fold(self, chunks: list[Json]) -> Json:
        whole: Json = super().fold(chunks) | {"object": "chat.completion"}
        for choice in whole["choices"]:
            message = choice["message"] = choice.pop("delta") | {"refusal": None}
            calls: dict[int, Json] = {}
            for part in message.pop("tool_calls", ()):
                merge(calls.setdefault(part.pop("index"), {}), part)
            if calls:
                message |= {"tool_calls": [*calls.values()], "content": message["content"] or None}
        if "prompt_logprobs" in whole["choices"][0]:
            whole["prompt_logprobs"] = whole["choices"][0]["prompt_logprobs"]
        if "prompt_token_ids" in chunks[0]:
            whole["prompt_token_ids"] = chunks[0]["prompt_token_ids"]
        return whole

    def _content(self, delta: Delta) -> Json:
        message: Json = {"content": delta.text}
        if reasoning := delta.reasoning:  # Clients of vLLM read either name, by its version.
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls := self._call_parts(delta):
            message |= {"tool_calls": calls, "content": message["content"] or None}
        if self.generation.choices[delta.index].request.sampling.logprobs is None:
            return {"delta": message}
        scored = list(zip(delta.tokens, delta.logprobs, strict=False))
        return {"delta": message, "logprobs": logprobs.for_chat(scored, self.generation.tokenizer)}

    def _call_parts(self, delta: Delta) -> list[Json]:
        """Return one part for each call that the delta starts or adds to."""
        parts: dict[int, Json] = {}
        for event in delta.events:
            if isinstance(event, CallStart):
                index = self._num_calls[delta.index]
                self._num_calls[delta.index] += 1
                function = {"name": event.name, "arguments": ""}
                call_id = f"call_{uuid.uuid4().hex[:24]}"
                parts[index] = {"id": call_id, "type": "function", "function": function}
            elif isinstance(event, CallArguments):
                index = self._num_calls[delta.index] - 1
                merge(parts.setdefault(index, {}), {"function": {"arguments": event.text}})
        return [{"index": index} | part for index, part in parts.items()]
