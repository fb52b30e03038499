"""A request as the scheduler takes it, and the outputs and failures that it gives back."""

import enum
from array import array
from collections.abc import Collection, Iterator
from itertools import chain

import msgspec

from lockstep.scheduler.reasoning import ReasoningParams

MAX_BAD_WORDS_TOKENS = 1 << 15


class SamplingParams(msgspec.Struct, frozen=True):
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    # No run of tokens in this list may appear in the answer.
    bad_words: list[list[int]] = []
    allowed_token_ids: list[int] | None = None
    # How many alternatives to report beside each token. None reports no log-probabilities.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    grammar: str | None = None
    reasoning: ReasoningParams | None = None
    digests: bool = False  # Whether to report a digest of the logits behind each token.
    # If set, the request is a replay: its prompt goes on with an answer from this position. Each
    # token of that answer, and one more, is drawn again from its row of the prompt.
    answer_start: int = 0

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def has_token_limits(self) -> bool:
        return bool(self.bad_words) or self.allowed_token_ids is not None


class Tenancy(msgspec.Struct, frozen=True, array_like=True):
    """Whose accounts a request is charged to."""

    key: str = ""  # The label of its API key.
    weight: float = 1.0  # That key's.
    fairness_id: str = ""  # Without one, the client's request is a flow of its own.


class Request(msgspec.Struct, frozen=True):
    id: str
    prompt: list[int]
    max_tokens: int | None = None  # None runs to the end of the context.
    stop_tokens: frozenset[int] = frozenset()
    sampling: SamplingParams = msgspec.field(default_factory=SamplingParams)
    cache_salt: str = ""
    streamed: bool = False  # A streamed answer cannot be rewound: the client has its tokens.
    priority: int = 0  # Lower values are served first.
    # Set if the request was taken before, and then lost its ranks or was withdrawn from them: the
    # tokens that it goes on from. They include any that the loop detector has since undone.
    resumed: list[int] | None = None
    parent: str = ""  # The id of the client's request, if this is one of its choices.
    tenancy: Tenancy = Tenancy()

    @property
    def parent_id(self) -> str:
        return self.parent or self.id

    @property
    def flow(self) -> str:
        """Its account among those of its API key."""
        return self.tenancy.fairness_id or self.parent_id


class ErrorCode(enum.StrEnum):
    """Why a request failed. Clients see these values."""

    INVALID_PROMPT = "invalid_prompt"
    CONTEXT_LENGTH = "context_length_exceeded"
    INVALID_GRAMMAR = "invalid_grammar"
    CLIENT_TOO_SLOW = "client_too_slow"
    QUEUE_FULL = "queue_full"
    UNAVAILABLE = "unavailable"
    VERDICT_MISMATCH = "verdict_mismatch"
    NOT_FINITE = "not_finite"
    COMMIT_FAILED = "commit_failed"
    RESUME_MISMATCH = "resume_mismatch"
    REPEATED_CRASH = "repeated_crash"


class Failure(msgspec.Struct, frozen=True):
    code: ErrorCode
    message: str
    # For a mismatch: the ranks at fault, if any can be named, and the part of the step.
    faulty_ranks: tuple[int, ...] = ()
    part: str = ""


class TokenLogprobs(msgspec.Struct, frozen=True, array_like=True):
    """A token's log-probability and rank, and the likeliest tokens at its position."""

    logprob: float
    rank: int
    # Packed as int32 and float32, since for a long prompt lists would take far more memory.
    ids: bytes
    logprobs: bytes

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(zip(array("i", self.ids), array("f", self.logprobs), strict=True))


class RequestOutput(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What one step gave a request. An output with `finish_reason` or `failure` is its last."""

    request_id: str
    tokens: list[int] = []
    cached_tokens: int = 0
    finish_reason: str | None = None
    failure: Failure | None = None
    # One for each token. There may be more, for tokens that a stop cut off.
    logprobs: list[TokenLogprobs] = []
    # In the first output only: one for each token of the prompt except the first.
    prompt_logprobs: list[TokenLogprobs] = []
    # After a loop: the answer, including `tokens`, is cut back to this length.
    rewound_to: int | None = None
    # For each token, the experts of the row that gave it, as [layers, top_k] of `expert_id_type`.
    routed_experts: list[bytes] = []
    prompt_routed_experts: bytes = b""  # In the first output only: those of all earlier rows.
    digests: list[int] = []  # One for each token, if they were asked for. There may be more.
    # In a replay's one output: each token that was drawn, with the digest of its logits.
    replayed: list[tuple[int, int]] = []


class Outputs(msgspec.Struct, array_like=True):
    """A step's outputs. Those that are one token and nothing else are kept as columns."""

    others: list[RequestOutput] = []
    request_ids: list[str] = []
    tokens: list[int] = []
    cached_tokens: list[int] = []

    def __iter__(self) -> Iterator[RequestOutput]:
        tokens = ([token] for token in self.tokens)
        return chain(self.others, map(RequestOutput, self.request_ids, tokens, self.cached_tokens))


def validate_request(request: Request, vocab_size: int, max_seq_len: int) -> Failure | None:
    """Return why the request can never run, or None if it can."""
    return validate_length(request, max_seq_len) or _validate_tokens(request, vocab_size)


def validate_length(request: Request, max_seq_len: int) -> Failure | None:
    length = len(request.prompt)
    if length == 0:
        return Failure(ErrorCode.INVALID_PROMPT, "The prompt is empty.")
    max_tokens = request.max_tokens or 1
    if length + max_tokens > max_seq_len:
        return Failure(
            ErrorCode.CONTEXT_LENGTH,
            f"This model's maximum context length is {max_seq_len} tokens. The prompt's {length} "
            f"tokens and {max_tokens} more for the answer exceed it. Shorten the prompt or lower "
            "max_tokens.",
        )
    return None


def _validate_tokens(request: Request, vocab_size: int) -> Failure | None:
    sampling = request.sampling
    if sampling.allowed_token_ids == []:
        return _invalid("`allowed_token_ids` is empty, so it allows no token.")
    token_lists: dict[str, Collection[int]] = {
        "the prompt": request.prompt,
        "`stop_token_ids`": request.stop_tokens,
        "`logit_bias`": sampling.logit_bias,
        "`allowed_token_ids`": sampling.allowed_token_ids or (),
    }
    if reasoning := sampling.reasoning:
        markers = reasoning.start_token, reasoning.end_token, reasoning.lead_token or 0
        token_lists["the markers of reasoning"] = markers
    if sampling.bad_words:
        if not all(sampling.bad_words):
            return _invalid("An entry of `bad_words` has no tokens.")
        if (total := sum(map(len, sampling.bad_words))) > MAX_BAD_WORDS_TOKENS:
            return _invalid(f"`bad_words` has {total} tokens; the limit is {MAX_BAD_WORDS_TOKENS}.")
        token_lists["`bad_words`"] = list(chain.from_iterable(sampling.bad_words))
    for name, tokens in token_lists.items():
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < vocab_size:
                where = f"outside the vocabulary (0 to {vocab_size - 1}), in {name}"
                return _invalid(f"Token id {token} is {where}.")
    return None


def _invalid(message: str) -> Failure:
    return Failure(ErrorCode.INVALID_PROMPT, message)
