"""Responses in OpenAI's form, whole or as server-sent events."""

import time
import uuid
from dataclasses import dataclass, field

import msgspec

from lockstep.frontend.generation import Piece
from lockstep.frontend.schema import Parameters

DONE = b"data: [DONE]\n\n"


def event(body: dict[str, object]) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


@dataclass
class Reply:
    model: str
    chat: bool
    prompt: list[int]
    parameters: Parameters
    created: int = field(default_factory=lambda: int(time.time()))
    completion_tokens: int = 0

    def __post_init__(self) -> None:
        self.id = f"{'chatcmpl' if self.chat else 'cmpl'}-{uuid.uuid4().hex}"

    def whole(self, pieces: list[Piece]) -> dict[str, object]:
        text = "".join(piece.text for piece in pieces)
        tokens = [token for piece in pieces for token in piece.tokens]
        joined = Piece(text, tokens, pieces[-1].cached_tokens, pieces[-1].finish)
        choice = self._choice(joined, "message")
        return self._envelope("chat.completion", [choice]) | {"usage": self._usage(joined)}

    def events(self, piece: Piece) -> bytes:
        kind, options = "chat.completion.chunk", self.parameters.stream_options
        data = event(self._envelope(kind, [self._choice(piece, "delta")]))
        if piece.finish and options and options.include_usage:
            data += event(self._envelope(kind, []) | {"usage": self._usage(piece)})
        return data + DONE if piece.finish else data

    def _choice(self, piece: Piece, chat_key: str) -> dict[str, object]:
        first = self.completion_tokens == 0
        self.completion_tokens += len(piece.tokens)
        choice: dict[str, object] = {"index": 0, "logprobs": None, "finish_reason": piece.finish}
        if self.chat:
            choice[chat_key] = ({"role": "assistant"} if first else {}) | {"content": piece.text}
        else:
            choice["text"] = piece.text
        if self.parameters.return_token_ids:
            choice["token_ids"] = piece.tokens
        return choice

    def _envelope(self, chat_kind: str, choices: list[dict[str, object]]) -> dict[str, object]:
        return {
            "id": self.id,
            "object": chat_kind if self.chat else "text_completion",
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _usage(self, last: Piece) -> dict[str, object]:
        return {
            "prompt_tokens": len(self.prompt),
            "completion_tokens": self.completion_tokens,
            "total_tokens": len(self.prompt) + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": last.cached_tokens},
        }
