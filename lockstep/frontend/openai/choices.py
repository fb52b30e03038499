"""What chat and text completions share: replies that are lists of choices."""

from abc import abstractmethod
from typing import Any, NamedTuple

from lockstep.frontend.errors import ApiError
from lockstep.frontend.generation import Generation
from lockstep.frontend.openai import logprobs
from lockstep.frontend.openai.schema import ChoicesRequest, StreamOptions
from lockstep.frontend.protocol.endpoint import Reply
from lockstep.frontend.protocol.events import Delta
from lockstep.frontend.protocol.options import Json
from lockstep.frontend.protocol.request import JsonFormat


class ReplyOptions(NamedTuple):
    stream_options: StreamOptions
    prompt_logprobs: bool
    token_ids: bool
    routed_experts_start: int

    @classmethod
    def of(cls, body: ChoicesRequest) -> "ReplyOptions":
        stream_options = body.stream_options if body.stream else StreamOptions(include_usage=True)
        has_prompt_logprobs = body.prompt_logprobs is not None
        return cls(
            stream_options or StreamOptions(),
            has_prompt_logprobs,
            body.return_token_ids,
            body.routed_experts_prompt_start,
        )


def json_format(body: ChoicesRequest) -> JsonFormat | None:
    if body.response_format is None or body.response_format.type == "text":
        return None
    if body.response_format.type == "json_object":
        return JsonFormat({"type": "object"})
    if (named := body.response_format.json_schema) is None:
        raise ApiError("`response_format` needs a `json_schema`.", param="response_format")
    return JsonFormat(named.schema, bool(named.strict))


class ChoicesReply(Reply):
    terminator = b"data: [DONE]\n\n"
    chunk_object: str

    def __init__(self, options: ReplyOptions, generation: Generation) -> None:
        super().__init__(generation)
        self._options = options

    @abstractmethod
    def _content(self, delta: Delta) -> Json:
        """Return the fields of a chunk's choice that are particular to the route."""

    def start(self) -> list[Json]:
        return []

    def add(self, delta: Delta) -> list[Json]:
        choice = {"index": delta.index, "logprobs": None, "finish_reason": delta.finish_reason}
        choice |= self._content(delta)
        options, tokenizer = self._options, self.generation.tokenizer
        extras: Json = {}
        if options.prompt_logprobs and delta.first:
            extras["prompt_logprobs"] = logprobs.for_prompt(self._scored_prompt(delta), tokenizer)
        if options.token_ids:
            extras["token_ids"] = delta.tokens
        if finish := delta.finish:
            extras["stop_reason"] = finish.stop_reason
            extras |= self._trace_fields(delta.index)
        chunk = self._chunk([choice | extras])
        if options.stream_options.include_usage:
            chunk["usage"] = (
                self._usage() if options.stream_options.continuous_usage_stats else None
            )
        return [chunk]

    def end(self) -> list[Json]:
        wanted = self._options.stream_options.include_usage
        return [self._chunk([]) | {"usage": self._usage()}] if wanted else []

    def fail(self, error: ApiError) -> list[Json]:
        return [error.body()]

    def fold(self, chunks: list[Json]) -> Json:
        choices: dict[int, Json] = {}
        for chunk in chunks:
            for choice in chunk["choices"]:
                merge(choices.setdefault(choice["index"], {}), choice)
        return chunks[-1] | {"choices": list(choices.values())}

    def _trace_fields(self, index: int) -> Json:
        generation = self.generation
        fields: Json = {}
        trace, prompt = generation.traces[index], generation.choices[index].request.prompt
        if routed := trace.routed_experts(min(self._options.routed_experts_start, len(prompt))):
            fields["routed_experts"] = routed
        if generation.choices[index].request.sampling.digests:
            fields["receipt"] = generation.receipt(index)
        if generation.served_by.weight_version is None:
            return fields
        return fields | {"weight_versions": trace.weight_versions()}

    def _scored_prompt(self, delta: Delta) -> logprobs.TokensWithLogprobs:
        prompt = self.generation.choices[delta.index].request.prompt
        return list(zip(prompt, [None, *delta.prompt_logprobs], strict=False))

    def _chunk(self, choices: list[Json]) -> Json:
        generation = self.generation
        return {
            "id": generation.id,
            "object": self.chunk_object,
            "created": generation.created,
            "model": generation.model_name,
            "choices": choices,
            **generation.model_fields,
        }

    def _usage(self) -> Json:
        generation = self.generation
        prompt, completion = generation.num_prompt_tokens, generation.num_completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": generation.num_cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": generation.num_reasoning_tokens},
        }


def merge(whole: dict[str, Any], part: dict[str, Any]) -> None:
    """Add part of a chunk to what earlier chunks gave. Texts and lists grow; the rest is set."""
    for key, value in part.items():
        if isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            merge(whole[key], value)
        elif isinstance(value, str | list) and whole.get(key):
            whole[key] = whole[key] + value
        elif value is not None or key not in whole:
            whole[key] = value
