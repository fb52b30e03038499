"""Preprocessing: turns a parsed body into the requests that the ranks run, one for each choice."""

import secrets
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from lockstep.frontend.errors import ApiError
from lockstep.frontend.grammar.build import requested_grammar
from lockstep.frontend.grammar.validator import GrammarValidator
from lockstep.frontend.openai.schema import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
)
from lockstep.frontend.openai.serialize import Generation
from lockstep.frontend.served_model import ServedModel
from lockstep.frontend.text.chat_template import chat_prompt, prepare_tools, reasoning_params
from lockstep.frontend.text.output import OutputProcessor
from lockstep.frontend.tools.parser import ToolCallParser
from ranks.leader.protocol import EngineReady
from scheduler.request import Request, SamplingParams, validate_request

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default `max_tokens` for /v1/completions.
# This bounds the size of a response. It counts every alternative of every token of every choice.
MAX_LOGPROBS = 1_000_000


async def prepare_chat(
    body: ChatRequest, model: ServedModel, limits: EngineReady, validator: GrammarValidator
) -> Generation:
    """Validate a chat request, and render and tokenize its prompt."""
    if body.top_logprobs and not body.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
    new_tool_parser, tool_grammar = prepare_tools(body, model)
    grammar = requested_grammar(body)
    if grammar and tool_grammar:
        raise ApiError(
            "A required tool call cannot go with structured output.", param="tool_choice"
        )
    if grammar:
        new_tool_parser = None  # The whole answer follows the grammar, so none of it is a call.
    grammar = await validator.validate(grammar or tool_grammar, limits.vocab_size)
    prompt = await chat_prompt(body, model)
    sampling = _sampling_params(
        body,
        model,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
        grammar=grammar,
        reasoning=reasoning_params(body, prompt, model, has_grammar=grammar is not None),
    )
    return _build_generation(
        body,
        [prompt],
        sampling,
        model,
        limits,
        requested_max_tokens=body.max_completion_tokens or body.max_tokens,
        default_max_tokens=model.max_new_tokens or limits.max_seq_len,
        new_tool_parser=new_tool_parser,
    )


async def prepare_completion(
    body: CompletionRequest, model: ServedModel, limits: EngineReady, validator: GrammarValidator
) -> Generation:
    """Validate a completion request, and tokenize its prompts."""
    if body.max_tokens == 0 and not body.echo:
        raise ApiError("`max_tokens` can be 0 only with `echo`.", param="max_tokens")
    given, tokenizer = _list_prompts(body), model.tokenizer
    prompt_logprobs = body.prompt_logprobs
    if prompt_logprobs is None and body.echo:
        prompt_logprobs = body.logprobs
    sampling = _sampling_params(
        body,
        model,
        logprobs=body.logprobs,
        prompt_logprobs=prompt_logprobs,
        grammar=await validator.validate(requested_grammar(body), limits.vocab_size),
    )
    prompts = [
        await tokenizer.encode(prompt, body.add_special_tokens)
        if isinstance(prompt, str)
        else prompt
        for prompt in given
    ]
    generation = _build_generation(
        body,
        prompts,
        sampling,
        model,
        limits,
        # The ranks always generate a token. With `max_tokens: 0` the output processor drops it.
        requested_max_tokens=1 if body.max_tokens == 0 else body.max_tokens,
        default_max_tokens=max(DEFAULT_COMPLETION_TOKENS, body.min_tokens),
    )
    if body.echo:
        generation.echo_texts = [
            prompt if isinstance(prompt, str) else tokenizer.decode(prompt, keep_special=True)
            for prompt in given
        ]
    return generation


def _list_prompts(body: CompletionRequest) -> list[str | list[int]]:
    """Return the prompts as a list. `prompt` may be text, token ids, or a list of either."""
    given = body.prompt
    is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts: list[Any] = list(given) if is_batch else [given]
    if len(prompts) * body.n > MAX_CHOICES:
        raise ApiError(f"Prompts times `n` may be at most {MAX_CHOICES}.", param="prompt")
    for prompt in prompts:
        is_token_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        if not (is_token_ids or isinstance(prompt, str)):
            raise ApiError("A prompt must be text or a list of token ids.", param="prompt")
        if not prompt:
            raise ApiError("The prompt is empty.", code="invalid_prompt", param="prompt")
    return prompts


def _sampling_params(body: GenerationRequest, model: ServedModel, **extra: Any) -> SamplingParams:
    return SamplingParams(
        temperature=0.0 if model.force_greedy else body.temperature,
        top_p=body.top_p,
        top_k=max(body.top_k, 0),
        min_p=body.min_p,
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        min_tokens=body.min_tokens,
        **extra,
    )


def _build_generation(
    body: ChatRequest | CompletionRequest,
    prompts: list[list[int]],
    sampling: SamplingParams,
    model: ServedModel,
    limits: EngineReady,
    requested_max_tokens: int | None,
    default_max_tokens: int,
    new_tool_parser: Callable[[], ToolCallParser] | None = None,
) -> Generation:
    """Return a generation with `body.n` choices for each prompt.

    A limit on tokens that the client requested must fit the context. The default is cut to fit.
    """
    generation = Generation(body, model)
    stop_tokens = frozenset(body.stop_token_ids)
    if not body.ignore_eos:
        stop_tokens |= model.eos_tokens
    num_logprobs = 0
    for prompt in prompts:
        tokens_left = limits.max_seq_len - len(prompt)
        max_tokens = requested_max_tokens or max(min(default_max_tokens, tokens_left), 1)
        template = Request(
            id="",
            prompt=prompt,
            max_tokens=max_tokens,
            stop_tokens=stop_tokens,
            sampling=sampling,
            cache_salt=body.cache_salt,
            streamed=body.stream,
        )
        if failure := validate_request(template, limits.vocab_size, limits.max_seq_len):
            raise ApiError.from_failure(failure)
        if body.min_tokens > max_tokens:
            raise ApiError(
                f"min_tokens ({body.min_tokens}) is more than the answer may have ({max_tokens}).",
                param="min_tokens",
            )
        if sampling.logprobs is not None:
            num_logprobs += body.n * max_tokens * (sampling.logprobs + 1)
        if sampling.prompt_logprobs is not None:
            num_logprobs += body.n * len(prompt) * (sampling.prompt_logprobs + 1)
        for number in range(body.n):
            index = len(generation.choices)
            # A prompt's choices have consecutive seeds, which wrap round as a signed 64-bit number.
            seed = (sampling.seed + number + 2**63) % 2**64 - 2**63
            request = replace(
                template, id=f"{generation.id}-{index}", sampling=replace(sampling, seed=seed)
            )
            generation.choices.append(OutputProcessor(index, request, body, model, new_tool_parser))
    if num_logprobs > MAX_LOGPROBS:
        raise ApiError(
            f"This asks for up to {num_logprobs} log-probabilities, and the limit is "
            f"{MAX_LOGPROBS}. Lower max_tokens, n, or the number of alternatives."
        )
    return generation
