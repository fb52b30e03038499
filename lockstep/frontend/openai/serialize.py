"""Builds responses in OpenAI's format, either whole or as the chunks of a stream."""

import time
import uuid
from collections import Counter
from typing import Any

from lockstep.frontend.openai import logprobs
from lockstep.frontend.openai.schema import ChatRequest, CompletionRequest, StreamOptions
from lockstep.frontend.served_model import ServedModel
from lockstep.frontend.text.output import Delta, OutputProcessor

Json = dict[str, Any]


class Generation:
    """One chat or completion request in progress, and the JSON of its response.

    There are `n` choices for each prompt, numbered prompt by prompt.
    """

    def __init__(self, body: ChatRequest | CompletionRequest, model: ServedModel) -> None:
        self.body = body
        self.choices: list[OutputProcessor] = []
        self.echo_texts: list[str] = []  # Each prompt's text, if the request has `echo`.
        self._is_chat = isinstance(body, ChatRequest)
        self.id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._model_name = body.model or model.names[0]
        self._tokenizer = model.tokenizer
        self._created = int(time.time())
        self._text_offsets: Counter[int] = Counter()
        self._stream_options = body.stream_options or StreamOptions()

    @property
    def num_prompt_tokens(self) -> int:
        """The length of all prompts. Each counts once, however many choices it has."""
        return sum(len(choice.request.prompt) for choice in self.choices[:: self.body.n])

    @property
    def num_completion_tokens(self) -> int:
        return sum(choice.num_generated for choice in self.choices)

    def full_response(self, deltas: list[Delta]) -> Json:
        """Return the body that is not streamed, given one merged delta for each choice."""
        choices = [self._choice(delta, streamed=False) for delta in deltas]
        response = self._envelope("chat.completion", choices) | {"usage": self._usage()}
        if self._is_chat and "prompt_logprobs" in choices[0]:
            response["prompt_logprobs"] = choices[0]["prompt_logprobs"]
        return response

    def first_chunks(self) -> list[Json]:
        """Return the chunks that open a chat's stream, with the role of each choice.

        OpenAI's client fails unless it first sees the choices in the order of their indexes.
        """
        if not self._is_chat:
            return []
        chunks = [self.chunk(Delta(index, first=False)) for index in range(len(self.choices))]
        for chunk in chunks:
            chunk["choices"][0]["delta"]["role"] = "assistant"
        return chunks

    def chunk(self, delta: Delta) -> Json:
        """Return the chunk that streams one delta."""
        chunk = self._envelope("chat.completion.chunk", [self._choice(delta, streamed=True)])
        if self._stream_options.include_usage:
            chunk["usage"] = self._usage() if self._stream_options.continuous_usage_stats else None
        return chunk

    def last_chunks(self) -> list[Json]:
        """Return the closing chunk with the usage, if the request asked for it."""
        if not self._stream_options.include_usage:
            return []
        return [self._envelope("chat.completion.chunk", []) | {"usage": self._usage()}]

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        body, prompt = self.body, self.choices[delta.index].request.prompt
        choice: Json = {
            "index": delta.index,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
        }
        tokens = list(zip(delta.tokens, delta.logprobs, strict=False))
        prompt_tokens = []
        if delta.first:
            prompt_tokens = list(zip(prompt, [None, *delta.prompt_logprobs], strict=False))
        if isinstance(body, ChatRequest):
            choice["delta" if streamed else "message"] = _message(delta, streamed)
            if body.logprobs:
                choice["logprobs"] = logprobs.for_chat(tokens, self._tokenizer)
        else:
            echoed = body.echo and delta.first
            choice["text"] = (self.echo_texts[delta.index // body.n] if echoed else "") + delta.text
            if body.logprobs is not None:
                choice["logprobs"], self._text_offsets[delta.index] = logprobs.for_completion(
                    [*prompt_tokens, *tokens] if echoed else tokens,
                    self._tokenizer,
                    self._text_offsets[delta.index],
                )
        if body.prompt_logprobs is not None and delta.first:
            choice["prompt_logprobs"] = logprobs.for_prompt(prompt_tokens, self._tokenizer)
        if body.return_token_ids:
            choice["token_ids"] = delta.tokens
        return choice

    def _envelope(self, chat_object: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": chat_object if self._is_chat else "text_completion",
            "created": self._created,
            "model": self._model_name,
            "choices": choices,
        }

    def _usage(self) -> Json:
        prompt, completion = self.num_prompt_tokens, self.num_completion_tokens
        cached = sum(choice.cached_tokens for choice in self.choices[:: self.body.n])
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "reasoning_tokens": sum(choice.reasoning_state.length for choice in self.choices)
            },
        }


def _message(delta: Delta, streamed: bool) -> Json:
    message: Json = {} if streamed else {"role": "assistant"}
    message["content"] = None if delta.tool_calls and not delta.text else delta.text
    if delta.reasoning:  # Clients of vLLM read either name, depending on its version.
        message["reasoning"] = message["reasoning_content"] = delta.reasoning
    if delta.tool_calls:
        message["tool_calls"] = [
            {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            | ({"index": index} if streamed else {})
            for index, (name, arguments) in enumerate(delta.tool_calls)
        ]
    return message
