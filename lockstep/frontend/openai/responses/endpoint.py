"""POST /v1/responses: translates a request, with the stored turns before it."""

from functools import cache, partial

import msgspec

from lockstep.frontend.errors import ApiError
from lockstep.frontend.http.body import check_size
from lockstep.frontend.openai.responses.items import to_messages, to_tool_choice, to_tools
from lockstep.frontend.openai.responses.reply import ResponseReply
from lockstep.frontend.openai.responses.schema import Item, ResponsesRequest, TextFormat
from lockstep.frontend.openai.responses.store import (
    StoredResponse,
    TenantResponses,
    response_ids_in,
)
from lockstep.frontend.protocol.endpoint import Endpoint, ParsedRequest, shared_options
from lockstep.frontend.protocol.options import Json
from lockstep.frontend.protocol.parameters import ParameterParser, unsupported
from lockstep.frontend.protocol.request import (
    Conversation,
    GenerationRequest,
    JsonFormat,
    Message,
    Thinking,
)
from lockstep.frontend.workers import MAX_SMALL_BYTES

LOGPROBS = "message.output_text.logprobs"


class _Output(msgspec.Struct):
    output: list[Item]


class ResponsesEndpoint(Endpoint[ResponsesRequest]):
    body_type = ResponsesRequest
    id_prefix = "resp_"

    def __init__(self, parameters: ParameterParser, store: TenantResponses) -> None:
        self._parameters = parameters
        self._store = store

    def input_size(self, data: bytes) -> int:
        """A small body can stand for a long stored conversation."""
        size = len(data)
        named = response_ids_in(data.decode("latin-1")) if size <= MAX_SMALL_BYTES else []
        for response_id in named:
            if size <= MAX_SMALL_BYTES:
                size += sum(turn.size for turn in self._store.conversation(response_id) or ())
        return size

    def parse(self, body: ResponsesRequest) -> ParsedRequest:
        if LOGPROBS in body.include:
            raise unsupported("include", f"`{LOGPROBS}`")
        given = (
            [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
        )
        items = self._without_references(given)
        messages = to_messages(self._earlier_items(body.previous_response_id) + items)
        if body.instructions:
            messages.insert(0, Message("system", body.instructions))
        if not messages:
            raise ApiError("`input` is empty.", param="input")
        tools = to_tools(body.tools, self._parameters)
        conversation = Conversation(
            messages,
            [tool for tool, _ in tools],
            to_tool_choice(body),
            Thinking.with_effort(body.reasoning.effort if body.reasoning else None),
            body.chat_template_kwargs,
        )
        text_format = (body.text and body.text.format) or TextFormat("text")
        request = GenerationRequest(
            conversation,
            shared_options(body),
            max_tokens=body.max_output_tokens or body.max_tokens,
            json_format=_json_format(text_format),
        )
        entry = StoredResponse(body.previous_response_id, msgspec.json.encode(items), b"")
        new_reply = partial(
            ResponseReply,
            _settings(body, text_format),
            {tool.name: identity for tool, identity in tools},
            self._store,
            [entry] if body.store else [],
        )
        return ParsedRequest(request, new_reply)

    def _earlier_items(self, response_id: str | None) -> list[Item]:
        if (turns := self._store.conversation(response_id)) is None:
            message = (
                f"The response `{response_id}`, or one before it, is not stored here. It may have "
                "been dropped, or made by another server. Send the whole conversation as `input`."
            )
            raise ApiError(message, 404, "previous_response_not_found", "previous_response_id")
        check_size(sum(len(turn.input) for turn in turns), "The stored conversation")
        items: list[Item] = []
        for turn in turns:
            items += msgspec.json.decode(turn.input, type=list[Item])
            items += msgspec.json.decode(turn.response, type=_Output).output
        return items

    def _without_references(self, items: list[Item]) -> list[Item]:
        """Replace each reference to an item of a stored response by that item."""

        @cache
        def output_of(response_id: str) -> dict[str | None, Item]:
            stored = self._store.get(response_id)
            output = msgspec.json.decode(stored.response, type=_Output).output if stored else []
            return {item.id: item for item in output}

        resolved, size = [], 0
        for item in items:
            if item.type == "item_reference" or (item.id and not item.type and not item.role):
                outputs = map(output_of, response_ids_in(item.id or "")[:1])
                if (found := next(outputs, {}).get(item.id)) is None:
                    raise ApiError(f"The item `{item.id}` is not stored here.", 404, param="input")
                size += len(msgspec.json.encode(found))
                check_size(size, "What the input refers to")
                item = found
            resolved.append(item)
        return resolved


def _json_format(text_format: TextFormat) -> JsonFormat | None:
    if text_format.type != "json_schema":
        return JsonFormat({"type": "object"}) if text_format.type == "json_object" else None
    if text_format.schema is None:
        raise ApiError("`text.format` needs a `schema`.", param="text.format.schema")
    return JsonFormat(text_format.schema, bool(text_format.strict))


def _settings(body: ResponsesRequest, text_format: TextFormat) -> Json:
    """Return the parameters that a response repeats, encoded so that the body can be freed."""
    tools = [
        ({"parameters": None, "strict": False} if tool.type == "function" else {})
        | msgspec.to_builtins(tool)
        for tool in body.tools
        if tool.type in ("function", "custom", "namespace")
    ]
    settings = {
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "store": body.store,
        "max_output_tokens": body.max_output_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "tools": tools,
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": text_format},
        "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
        "truncation": "disabled",
        "metadata": body.metadata,
    }
    return {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in settings.items()}
