"""The format of a receipt."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from lockstep.frontend.protocol.options import (
    MAX_ALLOWED_TOKENS,
    MAX_LISTED_TOKENS,
    Bias,
    NonNegative,
    Penalty,
    TokenRun,
)
from lockstep.ranks.model_record import ModelRecord
from lockstep.scheduler.reasoning import ReasoningParams
from lockstep.scheduler.request import Request, SamplingParams

FORMAT = 1
DIGEST_DIGITS = 8
Fraction = Annotated[float, Meta(ge=0, le=1)]
AllowedTokens = Annotated[list[NonNegative], Meta(max_length=MAX_ALLOWED_TOKENS)]
Name = Annotated[str, Meta(max_length=4096)]
# The fields of `ReceiptParameters` that `SamplingParams` has in the same form.
SHARED_FIELDS = (
    "temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty",
    "repetition_penalty", "logit_bias", "min_tokens", "allowed_token_ids", "reasoning",
)  # fmt: skip


class Origin(Struct, frozen=True):
    """All that the logits of a prompt depend on."""

    model_digest: Name
    release: Name
    kernels: Name
    # The digest covers the rest. They are here so that `lockstep verify` can load the same model.
    revision: Name | None
    dtype: Literal["bfloat16", "float32"]
    quantization: Literal["int8", "int4"] | None
    kv_cache_dtype: Literal["auto", "fp8"]

    @classmethod
    def of(cls, record: ModelRecord) -> "Origin":
        options = record.options
        cache = "fp8" if options.kv_cache_dtype == "fp8" else "auto"
        loading = record.model.commit, options.dtype, options.quantization, cache
        return cls(record.model_digest(), record.release, record.kernels, *loading)  # type: ignore[arg-type]


class ReceiptParameters(Struct, frozen=True, forbid_unknown_fields=True):
    """How the tokens were drawn, with every default of the server's filled in."""

    # As text, since JavaScript and jq would round a number of 64 bits.
    seed: Annotated[str, Meta(pattern=r"^-?[0-9]{1,19}\Z")]
    temperature: Annotated[float, Meta(ge=0, le=2)]
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: NonNegative = 0
    min_p: Fraction = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[dict[NonNegative, Bias], Meta(max_length=MAX_LISTED_TOKENS)] = {}
    min_tokens: NonNegative = 0
    bad_words_ids: list[TokenRun] = []
    allowed_token_ids: AllowedTokens | None = None
    # The request's and the model's own.
    stop_token_ids: Annotated[list[NonNegative], Meta(max_length=2 * MAX_LISTED_TOKENS)] = []
    reasoning: ReasoningParams | None = None
    # These two are the arguments of `GrammarValidator.validate`.
    grammar: str | None = None
    grammar_frame: str | None = None

    def __post_init__(self) -> None:
        budgets = (self.reasoning.min_tokens, self.reasoning.max_tokens) if self.reasoning else ()
        if not all(-(2**63) <= (each or 0) < 2**63 for each in (int(self.seed), *budgets)):
            raise ValueError("The seed and the budgets of reasoning must fit in 64 bits")

    @classmethod
    def of(cls, request: Request, grammar: str | None, frame: str | None) -> "ReceiptParameters":
        sampling = request.sampling
        return cls(
            **{name: getattr(sampling, name) for name in SHARED_FIELDS},
            seed=str(sampling.seed),
            bad_words_ids=sampling.bad_words,
            stop_token_ids=sorted(request.stop_tokens),
            grammar=grammar,
            grammar_frame=frame,
        )

    def sampling(self) -> SamplingParams:
        """Return the ranks' parameters, without the grammar."""
        shared = {name: getattr(self, name) for name in SHARED_FIELDS}
        return SamplingParams(**shared, seed=int(self.seed), bad_words=self.bad_words_ids)


class Receipt(Struct, frozen=True):
    format: int
    model: Name
    origin: Origin
    prompt_token_ids: TokenRun
    parameters: ReceiptParameters
    token_ids: TokenRun
    logits_digest: Annotated[str, Meta(pattern=r"^[0-9a-f]*\Z")]  # DIGEST_DIGITS for each token.

    def __post_init__(self) -> None:
        if len(self.logits_digest) != DIGEST_DIGITS * len(self.token_ids):
            raise ValueError(f"`logits_digest` must have {DIGEST_DIGITS} digits for each token")

    def digest_at(self, position: int) -> int:
        return int(
            self.logits_digest[DIGEST_DIGITS * position : DIGEST_DIGITS * (position + 1)], 16
        )


def spell_digests(digests: list[int]) -> str:
    return "".join(f"{digest:0{DIGEST_DIGITS}x}" for digest in digests)
