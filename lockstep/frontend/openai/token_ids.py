"""POST /inference/v1/generate: token ids in, and token ids out, as trainers ask vLLM for them."""

from functools import partial
from typing import Annotated, ClassVar

from msgspec import Meta

from lockstep.frontend.openai import logprobs
from lockstep.frontend.openai.choices import ChoicesReply, ReplyOptions, json_format
from lockstep.frontend.openai.schema import ChoicesRequest, NumLogprobs
from lockstep.frontend.protocol.endpoint import Endpoint, ParsedRequest, shared_options
from lockstep.frontend.protocol.events import Delta
from lockstep.frontend.protocol.options import Json, NonNegative, Parameters
from lockstep.frontend.protocol.parameters import ParameterParser
from lockstep.frontend.protocol.request import REST_OF_CONTEXT, GenerationRequest, Prompts

OUTER_FIELDS = ("model", "stream", "stream_options", "cache_salt", "priority", "receipt")


class TokenSampling(ChoicesRequest, kw_only=True):
    """vLLM's `SamplingParams`. The checkpoint's defaults do not apply to them."""

    logprobs: NumLogprobs | None = None

    without_effect = ChoicesRequest.without_effect | {
        "detokenize", "spaces_between_special_tokens", "output_kind", "flat_logprobs"
    }  # fmt: skip


class TokenRequest(Parameters):
    token_ids: Annotated[list[NonNegative], Meta(min_length=1)]
    sampling_params: Json = {}
    # These mean what they do in the other routes, and are checked with `sampling_params`.
    model: str | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    cache_salt: str | None = None
    priority: int | None = None
    receipt: bool | None = None

    without_effect = frozenset({"request_id", "return_token_ids"})
    unsupported: ClassVar[Json] = {
        "features": None,
        "content_parts": None,
        "kv_transfer_params": None,
        "output_mode": "tokens",
    }


class TokenEndpoint(Endpoint[TokenRequest]):
    body_type = TokenRequest
    id_prefix = "generate-tokens-"

    def __init__(self, parameters: ParameterParser) -> None:
        self._parameters = parameters

    def parse(self, body: TokenRequest) -> ParsedRequest:
        outer = {name: getattr(body, name) for name in OUTER_FIELDS}
        fields = body.sampling_params | {k: v for k, v in outer.items() if v is not None}
        fields["return_token_ids"] = True
        params = self._parameters.parse(fields, TokenSampling, with_defaults=False)
        request = GenerationRequest(
            Prompts([body.token_ids]),
            shared_options(params),
            max_tokens=params.max_tokens,
            default_max_tokens=REST_OF_CONTEXT,
            json_format=json_format(params),
            n=params.n,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
            receipt=params.receipt,
        )
        return ParsedRequest(request, partial(TokenReply, ReplyOptions.of(params)))


class TokenReply(ChoicesReply):
    chunk_object = "generate"

    def fold(self, chunks: list[Json]) -> Json:
        whole = super().fold(chunks)
        by_choice = [choice.pop("prompt_logprobs", None) for choice in whole["choices"]]
        return whole | {"prompt_logprobs": by_choice[0]}

    def _content(self, delta: Delta) -> Json:
        if self.generation.choices[delta.index].request.sampling.logprobs is None:
            return {}
        scored = list(zip(delta.tokens, delta.logprobs, strict=False))
        return {"logprobs": logprobs.by_token_id(scored)}

    def _chunk(self, choices: list[Json]) -> Json:
        return super()._chunk(choices) | {"request_id": self.generation.id}
