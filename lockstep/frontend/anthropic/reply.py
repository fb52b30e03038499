"""Words a generation as the events of the Messages API."""

import uuid

from lockstep.frontend.anthropic.errors import error_body
from lockstep.frontend.errors import ApiError
from lockstep.frontend.generation import Generation
from lockstep.frontend.protocol.endpoint import Reply
from lockstep.frontend.protocol.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Delta,
    Event,
    Finish,
    Reasoning,
    Text,
)
from lockstep.frontend.protocol.options import Json
from lockstep.frontend.tools.json_stream import decode_arguments

# Some clients drop a thinking block that has no signature. Nothing checks it when it comes back.
SIGNATURE = "unsigned"


class MessageReply(Reply):
    """Each run of reasoning, each run of text and each call is one content block."""

    def __init__(self, max_tokens: int, generation: Generation) -> None:
        super().__init__(generation)
        self._max_tokens = max_tokens
        self._index = -1  # That of the last block that was opened.
        self._open_type: str | None = None
        self._stop: Json = {}

    def start(self) -> list[Json]:
        message: Json = {
            "id": self.generation.id,
            "type": "message",
            "role": "assistant",
            "model": self.generation.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
            **self.generation.model_fields,
        }
        return [{"type": "message_start", "message": message}]

    def add(self, delta: Delta) -> list[Json]:
        return [chunk for event in delta.events for chunk in self._chunks(event)]

    def end(self) -> list[Json]:
        delta = self._stop | self.generation.model_fields
        last = {"type": "message_delta", "delta": delta, "usage": self._usage()}
        return [last, {"type": "message_stop"}]

    def fail(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def fold(self, chunks: list[Json]) -> Json:
        message: Json = dict(chunks[0]["message"])
        blocks = message["content"] = []
        for chunk in chunks:
            if chunk["type"] == "content_block_start":
                blocks.append(dict(chunk["content_block"]))
            elif chunk["type"] == "content_block_delta":
                for key in chunk["delta"].keys() - {"type"}:
                    blocks[-1][key] = blocks[-1].get(key, "") + chunk["delta"][key]
            elif chunk["type"] == "content_block_stop" and "partial_json" in blocks[-1]:
                blocks[-1]["input"] = decode_arguments(blocks[-1].pop("partial_json"))
            elif chunk["type"] == "message_delta":
                message |= chunk["delta"] | {"usage": chunk["usage"]}
        return message

    def _chunks(self, event: Event) -> list[Json]:
        match event:
            case Reasoning():
                opening = self._open("thinking", thinking="", signature="")
                return [*opening, self._delta("thinking_delta", thinking=event.text)]
            case Text():
                return [*self._open("text", text=""), self._delta("text_delta", text=event.text)]
            case CallStart():
                call_id = f"toolu_{uuid.uuid4().hex[:24]}"
                return self._open("tool_use", id=call_id, name=event.name, input={})
            case CallArguments():
                return [self._delta("input_json_delta", partial_json=event.text)]
            case CallEnd():
                return self._close()
            case Finish():
                reason = self._stop_reason(event)
                stop_string = event.stop_string if reason == "stop_sequence" else None
                self._stop = {"stop_reason": reason, "stop_sequence": stop_string}
                # Clients read the first block without looking whether there is one.
                return (self._open("text", text="") if self._index < 0 else []) + self._close()

    def _open(self, block_type: str, **fields: object) -> list[Json]:
        """Begin a block, unless the open one is of this type."""
        if self._open_type == block_type:
            return []
        closing = self._close()
        self._index, self._open_type = self._index + 1, block_type
        block = {"type": block_type} | fields
        start = {"type": "content_block_start", "index": self._index, "content_block": block}
        return [*closing, start]

    def _close(self) -> list[Json]:
        block_type, self._open_type = self._open_type, None
        stop = {"type": "content_block_stop", "index": self._index}
        if block_type == "thinking":
            return [self._delta("signature_delta", signature=SIGNATURE), stop]
        return [stop] if block_type else []

    def _delta(self, delta_type: str, **fields: str) -> Json:
        delta = {"type": delta_type} | fields
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _stop_reason(self, finish: Finish) -> str:
        if finish.reason == "length":
            (choice,) = self.generation.choices
            at_context_end = choice.num_generated == choice.request.max_tokens != self._max_tokens
            return "model_context_window_exceeded" if at_context_end else "max_tokens"
        if finish.reason == "abort":
            return "pause_turn"
        if finish.reason == "tool_calls":
            return "tool_use"
        return "stop_sequence" if finish.stop_string else "end_turn"

    def _usage(self) -> Json:
        """Here `input_tokens` counts only those that were not found in the cache."""
        generation = self.generation
        return {
            "input_tokens": generation.num_prompt_tokens - generation.num_cached_tokens,
            "cache_read_input_tokens": generation.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": generation.num_completion_tokens,
        }
