"""POST /v1/completions."""

from functools import partial
from typing import Any

from lockstep.frontend.errors import ApiError
from lockstep.frontend.generation import Generation
from lockstep.frontend.openai import logprobs
from lockstep.frontend.openai.choices import ChoicesReply, ReplyOptions, json_format
from lockstep.frontend.openai.schema import CompletionRequest
from lockstep.frontend.protocol.endpoint import Endpoint, ParsedRequest, shared_options
from lockstep.frontend.protocol.events import Delta
from lockstep.frontend.protocol.options import MAX_CHOICES, Json
from lockstep.frontend.protocol.request import GenerationRequest, Prompts
from lockstep.frontend.text.detokenizer import Detokenizer, TextOffsets

DEFAULT_MAX_TOKENS = 16  # OpenAI's default for this route.


class CompletionsEndpoint(Endpoint[CompletionRequest]):
    body_type = CompletionRequest
    id_prefix = "cmpl-"

    def __init__(self, default_max_tokens: int = DEFAULT_MAX_TOKENS) -> None:
        self._default_max_tokens = default_max_tokens

    def parse(self, body: CompletionRequest) -> ParsedRequest:
        if body.max_tokens == 0 and not body.echo:
            raise ApiError("`max_tokens` can be 0 only with `echo`.", param="max_tokens")
        prompts, prompt_logprobs = _list_prompts(body), body.prompt_logprobs
        request = GenerationRequest(
            Prompts(prompts, body.add_special_tokens),
            shared_options(body),
            max_tokens=body.max_tokens,
            default_max_tokens=max(self._default_max_tokens, body.min_tokens),
            json_format=json_format(body),
            n=body.n,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs
            if prompt_logprobs is None and body.echo
            else prompt_logprobs,
            receipt=body.receipt,
        )
        echoes = None
        if body.echo:
            is_whole = body.truncate_prompt_tokens is None
            echoes = [text if is_whole and isinstance(text, str) else None for text in prompts]
        return ParsedRequest(request, partial(CompletionReply, echoes, ReplyOptions.of(body)))


def _list_prompts(body: CompletionRequest) -> list[str | list[int]]:
    """Return the prompts as a list. `prompt` may be text, token ids, or a list of either."""
    given = body.prompt
    is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts: list[Any] = list(given) if is_batch else [given]
    if len(prompts) * body.n > MAX_CHOICES:
        raise ApiError(f"Prompts times `n` may be at most {MAX_CHOICES}.", param="prompt")
    for prompt in prompts:
        is_token_ids = isinstance(prompt, list) and set(map(type, prompt)) <= {int}
        if not (is_token_ids or isinstance(prompt, str)):
            raise ApiError("A prompt must be text or a list of token ids.", param="prompt")
        if not prompt:
            raise ApiError("The prompt is empty.", code="invalid_prompt", param="prompt")
    return prompts


class CompletionReply(ChoicesReply):
    chunk_object = "text_completion"

    def __init__(
        self, echoes: list[str | None] | None, options: ReplyOptions, generation: Generation
    ) -> None:
        """With `echo`, `echoes` has each prompt's text, or None where its tokens must give it."""
        super().__init__(options, generation)
        self._echoes = echoes
        self._offsets: dict[int, TextOffsets] = {}

    def _content(self, delta: Delta) -> Json:
        prompt = self.generation.choices[delta.index].request.prompt
        ids = {"prompt_token_ids": prompt} if self._options.token_ids and delta.first else {}
        return self._text(delta) | ids

    def _text(self, delta: Delta) -> Json:
        choice, tokenizer = self.generation.choices[delta.index], self.generation.tokenizer
        prompt, echo = choice.request.prompt, ""
        if self._echoes and delta.first:
            echo = self._echoes[delta.index // self.generation.n] or tokenizer.decode(prompt, True)
        if choice.request.sampling.logprobs is None:
            return {"text": echo + delta.text}
        scored = [*self._scored_prompt(delta)] if self._echoes and delta.first else []
        offsets = self._echo_offsets(prompt, echo) if scored else []
        if delta.first:
            self._offsets[delta.index] = TextOffsets(choice.new_detokenizer(), len(echo))
        scored += zip(delta.tokens, delta.logprobs, strict=False)
        offsets += map(self._offsets[delta.index].push, delta.tokens)
        return {
            "text": echo + delta.text,
            "logprobs": logprobs.for_completion(scored, tokenizer, offsets),
        }

    def _echo_offsets(self, prompt: list[int], echo: str) -> list[int]:
        """The tokenizer may have added special tokens that the echo lacks. They take no room."""
        tokenizer = self.generation.tokenizer
        start = -max(tokenizer.decode_part(prompt, keep_special=True).find(echo), 0)
        offsets = map(TextOffsets(Detokenizer(tokenizer, keep_special=True), start).push, prompt)
        return [min(max(offset, 0), len(echo)) for offset in offsets]
