"""Words a generation as the events of the Responses API."""

import itertools
import uuid

import msgspec

from lockstep.frontend.errors import ApiError
from lockstep.frontend.generation import Generation
from lockstep.frontend.openai.responses.items import ToolIdentity, custom_input
from lockstep.frontend.openai.responses.store import StoredResponse, TenantResponses
from lockstep.frontend.protocol.endpoint import Reply
from lockstep.frontend.protocol.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Delta,
    Finish,
    Reasoning,
    Text,
)
from lockstep.frontend.protocol.options import Json

# For each type of item: the prefix of its id, and the name of the events that carry its text.
ITEM_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}


class ResponseReply(Reply):
    """Each run of reasoning, each run of text and each call is one item of the output."""

    def __init__(
        self,
        settings: Json,
        tools: dict[str, ToolIdentity],
        store: TenantResponses,
        to_store: list[StoredResponse],
        generation: Generation,
    ) -> None:
        """The entry in `to_store`, if any, moves to the store, where its memory is counted."""
        super().__init__(generation)
        self._settings = settings
        self._tools = tools
        self._store = store
        if to_store:
            store.put(generation.id, to_store.pop())
        self._output: list[Json] = []  # The items that are done.
        self._item: Json | None = None
        self._texts: list[str] = []  # Those of the open item.
        self._status = "in_progress"
        self._events: list[Json] = []
        self._sequence_numbers = itertools.count()

    def start(self) -> list[Json]:
        for name in ("response.created", "response.in_progress"):
            self._emit(name, response=self._response())
        return self._take_events()

    def add(self, delta: Delta) -> list[Json]:
        for event in delta.events:
            match event:
                case Reasoning():
                    self._open_text("reasoning", summary=[])
                    self._write(event.text)
                case Text():
                    self._open_text("message", role="assistant")
                    self._write(event.text)
                case CallStart():
                    self._open_call(self._tools[event.name])
                case CallArguments():
                    self._write(event.text)
                case CallEnd():
                    self._close("completed" if event.complete else "incomplete")
                case Finish():
                    self._status = (
                        "incomplete" if event.reason in ("length", "abort") else "completed"
                    )
                    items = [*self._output, *filter(None, [self._item])]
                    if self._status == "completed" and all(i["type"] == "reasoning" for i in items):
                        self._open_text("message", role="assistant")  # Clients expect an answer.
                    self._close(self._status)
        return self._take_events()

    def end(self) -> list[Json]:
        response = self._response() | {"usage": self._usage()}
        self._store.finish(self.generation.id, msgspec.json.encode(response))
        self._emit(f"response.{self._status}", response=response)
        return self._take_events()

    def fail(self, error: ApiError) -> list[Json]:
        self._status = "failed"
        # The schema has the error's fields in the event itself, and clients look under `error`.
        self._emit("error", code=error.code, message=str(error), param=error.param, **error.body())
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failure = {"error": {"code": code, "message": str(error)}}
        self._emit("response.failed", response=self._response() | failure)
        return self._take_events()

    def fold(self, chunks: list[Json]) -> Json:
        return dict(chunks[-1]["response"])

    def _open_text(self, kind: str, **fields: object) -> None:
        if self._item is None or self._item["type"] != kind:
            self._open(kind, content=[], **fields)
            self._emit_about_item("response.content_part.added", part=_part(kind, ""))

    def _open_call(self, tool: ToolIdentity) -> None:
        fields = {"call_id": f"call_{uuid.uuid4().hex[:24]}", "name": tool.name}
        if tool.namespace:
            fields["namespace"] = tool.namespace
        if tool.is_custom:
            self._open("custom_tool_call", input="", **fields)
        else:
            self._open("function_call", arguments="", **fields)

    def _open(self, kind: str, **fields: object) -> None:
        self._close("completed")
        key = self.generation.id.removeprefix("resp_")
        item_id = f"{ITEM_KINDS[kind][0]}_{key}_{len(self._output)}"
        self._item = {"id": item_id, "type": kind, "status": "in_progress"} | fields
        self._emit("response.output_item.added", output_index=len(self._output), item=self._item)

    def _write(self, text: str) -> None:
        assert self._item
        self._texts.append(text)
        if self._item["type"] != "custom_tool_call":  # Its input is still wrapped in JSON.
            self._emit_text("delta", delta=text)

    def _close(self, status: str) -> None:
        if (item := self._item) is None:
            return
        text, kind, done = "".join(self._texts), item["type"], item | {"status": status}
        if kind == "function_call":
            done["arguments"] = text
            self._emit_text("done", name=item["name"], arguments=text)
        elif kind == "custom_tool_call":
            done["input"] = custom_input(text)
            self._emit_text("delta", delta=done["input"])
            self._emit_text("done", input=done["input"])
        else:
            done["content"] = [_part(kind, text)]
            self._emit_text("done", text=text)
            self._emit_about_item("response.content_part.done", part=_part(kind, text))
        self._emit("response.output_item.done", output_index=len(self._output), item=done)
        self._output.append(done)
        self._item, self._texts = None, []

    def _emit_text(self, stage: str, **fields: object) -> None:
        assert self._item
        if self._item["type"] == "message":
            fields["logprobs"] = []
        self._emit_about_item(f"response.{ITEM_KINDS[self._item['type']][1]}.{stage}", **fields)

    def _emit_about_item(self, event_type: str, **fields: object) -> None:
        assert self._item
        if "content" in self._item:
            fields["content_index"] = 0
        self._emit(event_type, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _emit(self, event_type: str, **fields: object) -> None:
        number = next(self._sequence_numbers)
        self._events.append({"type": event_type, "sequence_number": number} | fields)

    def _take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def _response(self) -> Json:
        cut_off = self._status == "incomplete"
        return {
            "id": self.generation.id,
            "object": "response",
            "created_at": self.generation.created,
            "model": self.generation.model_name,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "output": list(self._output),
            **self.generation.model_fields,
        } | self._settings

    def _usage(self) -> Json:
        generation = self.generation
        prompt, completion = generation.num_prompt_tokens, generation.num_completion_tokens
        cached = {"cached_tokens": generation.num_cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": prompt,
            "input_tokens_details": cached,
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": generation.num_reasoning_tokens},
            "total_tokens": prompt + completion,
        }


def _part(kind: str, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
