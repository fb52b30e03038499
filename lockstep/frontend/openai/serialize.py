"""Responses in OpenAI's form, whole or as a stream's chunks."""

import time
import uuid
from collections import Counter
from typing import Any

from lockstep.frontend.openai import logprobs
from lockstep.frontend.openai.schema import ChatRequest, CompletionRequest, StreamOptions
from lockstep.frontend.served_model import Profile
from lockstep.frontend.text.output import Choice, Delta

Json = dict[str, Any]


class Reply:
    """Choices are numbered prompt by prompt, `n` to each."""

    def __init__(self, body: ChatRequest | CompletionRequest, profile: Profile) -> None:
        self.body = body
        self.choices: list[Choice] = []
        self.echoes: list[str] = []  # Each prompt's text, where it is to be repeated.
        self._chat = isinstance(body, ChatRequest)
        self.id = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._model = body.model or profile.names[0]
        self._tokenizer = profile.tokenizer
        self._created = int(time.time())
        self._offsets: Counter[int] = Counter()
        self._stream_options = body.stream_options or StreamOptions()

    def whole(self, deltas: list[Delta]) -> Json:
        """`deltas` has all of each choice, in order."""
        choices = [self._choice(delta, streamed=False) for delta in deltas]
        reply = self._envelope("chat.completion", choices) | {"usage": self._usage()}
        if self._chat and "prompt_logprobs" in choices[0]:
            reply["prompt_logprobs"] = choices[0]["prompt_logprobs"]
        return reply

    def first_chunks(self) -> list[Json]:
        """A chat's choices are opened in order: OpenAI's client cannot meet them in any other."""
        opened = range(len(self.choices) if self._chat else 0)
        chunks = [self.chunk(Delta(index, first=False)) for index in opened]
        for chunk in chunks:
            chunk["choices"][0]["delta"]["role"] = "assistant"
        return chunks

    def chunk(self, delta: Delta) -> Json:
        chunk = self._envelope("chat.completion.chunk", [self._choice(delta, streamed=True)])
        if self._stream_options.include_usage:
            chunk["usage"] = self._usage() if self._stream_options.continuous_usage_stats else None
        return chunk

    def last_chunks(self) -> list[Json]:
        if not self._stream_options.include_usage:
            return []
        return [self._envelope("chat.completion.chunk", []) | {"usage": self._usage()}]

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        body, prompt = self.body, self.choices[delta.index].request.prompt
        choice: Json = {"index": delta.index, "logprobs": None, "finish_reason": delta.finish}
        scored = list(zip(delta.tokens, delta.scores, strict=False))
        scored_prompt = []
        if delta.first:
            scored_prompt = list(zip(prompt, [None, *delta.prompt_scores], strict=False))
        if isinstance(body, ChatRequest):
            choice["delta" if streamed else "message"] = _message(delta, streamed)
            if body.logprobs:
                choice["logprobs"] = logprobs.for_chat(scored, self._tokenizer)
        else:
            echoed = body.echo and delta.first
            choice["text"] = (self.echoes[delta.index // body.n] if echoed else "") + delta.text
            if body.logprobs is not None:
                choice["logprobs"], self._offsets[delta.index] = logprobs.for_completion(
                    [*scored_prompt, *scored] if echoed else scored,
                    self._tokenizer,
                    self._offsets[delta.index],
                )
        if body.prompt_logprobs is not None and delta.first:
            choice["prompt_logprobs"] = logprobs.for_prompt(scored_prompt, self._tokenizer)
        if body.return_token_ids:
            choice["token_ids"] = delta.tokens
        return choice

    def _envelope(self, chat_kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": chat_kind if self._chat else "text_completion",
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }

    def _usage(self) -> Json:
        firsts = self.choices[:: self.body.n]
        prompt = sum(len(choice.request.prompt) for choice in firsts)
        completion = sum(choice.generated for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in firsts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(choice.thought.length for choice in self.choices)
            },
        }


def _message(delta: Delta, streamed: bool) -> Json:
    message: Json = {} if streamed else {"role": "assistant"}
    message["content"] = None if delta.calls and not delta.text else delta.text
    if delta.reasoning:  # vLLM has used both names.
        message["reasoning"] = message["reasoning_content"] = delta.reasoning
    if delta.calls:
        message["tool_calls"] = [
            {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            | ({"index": index} if streamed else {})
            for index, (name, arguments) in enumerate(delta.calls)
        ]
    return message
