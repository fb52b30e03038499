"""From a parsed body to the requests that the ranks run: one for each choice."""

import secrets
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from lockstep.frontend.errors import ApiError
from lockstep.frontend.grammar.build import requested_grammar
from lockstep.frontend.grammar.validator import Vetting
from lockstep.frontend.openai.schema import MAX_CHOICES, ChatRequest, CompletionRequest, Parameters
from lockstep.frontend.openai.serialize import Reply
from lockstep.frontend.served_model import Profile
from lockstep.frontend.text import chat_template
from lockstep.frontend.text.output import Choice
from lockstep.frontend.tools.parser import CallReader
from ranks.leader.protocol import EngineReady
from scheduler.request import Request, SamplingParams, validate_request

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions.
# Over all of a request's choices and tokens, counting each alternative. It bounds the response.
MAX_LOGPROBS = 1_000_000


async def prepare_chat(
    body: ChatRequest, profile: Profile, limits: EngineReady, vetting: Vetting
) -> Reply:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
    reader, call_grammar = chat_template.tool_use(body, profile)
    grammar = requested_grammar(body)
    if grammar and call_grammar:
        raise ApiError(
            "A required tool call cannot go with structured output.", param="tool_choice"
        )
    if grammar:
        reader = None  # The answer is held to the grammar, so nothing in it is a call.
    grammar = await vetting.approve(grammar or call_grammar, limits.vocab_size)
    prompt = await chat_template.chat_prompt(body, profile)
    sampling = _sampling(
        body,
        profile,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
        grammar=grammar,
        thinking=chat_template.thinking(body, prompt, profile, constrained=grammar is not None),
    )
    reply = Reply(body, profile)
    wanted = body.max_completion_tokens or body.max_tokens
    usual = profile.max_new_tokens or limits.max_seq_len
    _add_choices(reply, [prompt], sampling, wanted, usual, profile, limits, reader)
    return reply


async def prepare_completion(
    body: CompletionRequest, profile: Profile, limits: EngineReady, vetting: Vetting
) -> Reply:
    if body.max_tokens == 0 and not body.echo:
        raise ApiError("`max_tokens` can be 0 only with `echo`.", param="max_tokens")
    given, tokenizer = _prompts(body), profile.tokenizer
    echoed = body.logprobs if body.echo else None
    sampling = _sampling(
        body,
        profile,
        logprobs=body.logprobs,
        prompt_logprobs=echoed if body.prompt_logprobs is None else body.prompt_logprobs,
        grammar=await vetting.approve(requested_grammar(body), limits.vocab_size),
    )
    prompts = [
        await tokenizer.encode(prompt, body.add_special_tokens)
        if isinstance(prompt, str)
        else prompt
        for prompt in given
    ]
    reply = Reply(body, profile)
    wanted = 1 if body.max_tokens == 0 else body.max_tokens
    usual = max(COMPLETION_TOKENS, body.min_tokens)
    _add_choices(reply, prompts, sampling, wanted, usual, profile, limits)
    if body.echo:
        reply.echoes = [p if isinstance(p, str) else tokenizer.decode(p, True) for p in given]
    return reply


def _prompts(body: CompletionRequest) -> list[str | list[int]]:
    given = body.prompt
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts: list[Any] = list(given) if several else [given]
    if len(prompts) * body.n > MAX_CHOICES:
        raise ApiError(f"Prompts times `n` may be at most {MAX_CHOICES}.", param="prompt")
    for prompt in prompts:
        ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        if not (ids or isinstance(prompt, str)):
            raise ApiError("A prompt must be text or a list of token ids.", param="prompt")
        if not prompt:
            raise ApiError("The prompt is empty.", code="invalid_prompt", param="prompt")
    return prompts


def _sampling(body: Parameters, profile: Profile, **more: Any) -> SamplingParams:
    return SamplingParams(
        temperature=0.0 if profile.force_greedy else body.temperature,
        top_p=body.top_p,
        top_k=max(body.top_k, 0),
        min_p=body.min_p,
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        min_tokens=body.min_tokens,
        **more,
    )


def _add_choices(
    reply: Reply,
    prompts: list[list[int]],
    sampling: SamplingParams,
    wanted: int | None,
    usual: int,
    profile: Profile,
    limits: EngineReady,
    reader: Callable[[], CallReader] | None = None,
) -> None:
    """`wanted` is the client's limit on tokens. Without one, `usual` is cut to fit the context."""
    body = reply.body
    stops = frozenset(body.stop_token_ids) | (
        frozenset() if body.ignore_eos else profile.eos_tokens
    )
    reported = 0
    for prompt in prompts:
        most = wanted or max(min(usual, limits.max_seq_len - len(prompt)), 1)
        request = Request("", prompt, most, stops, sampling, body.cache_salt, body.stream)
        if failure := validate_request(request, limits.vocab_size, limits.max_seq_len):
            raise ApiError.of(failure)
        if body.min_tokens > most:
            message = f"min_tokens ({body.min_tokens}) is more than the answer may have ({most})."
            raise ApiError(message, param="min_tokens")
        for count, top in ((most, sampling.logprobs), (len(prompt), sampling.prompt_logprobs)):
            reported += 0 if top is None else body.n * count * (top + 1)
        for number in range(body.n):
            index = len(reply.choices)
            seed = (sampling.seed + number + 2**63) % 2**64 - 2**63
            mine = replace(request, id=f"{reply.id}-{index}", sampling=replace(sampling, seed=seed))
            reply.choices.append(Choice(index, mine, body, profile, reader))
    if reported > MAX_LOGPROBS:
        raise ApiError(
            f"This asks for up to {reported} log-probabilities, and the limit is {MAX_LOGPROBS}. "
            "Lower max_tokens, n, or the number of alternatives."
        )
