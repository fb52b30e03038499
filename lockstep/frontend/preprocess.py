"""Turns a neutral request into what the ranks run. All of this happens on a worker thread."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from lockstep.frontend.errors import ApiError
from lockstep.frontend.grammar.build import requested_grammar
from lockstep.frontend.grammar.checks import SchemaChecks
from lockstep.frontend.harmony.turn import plan_turn
from lockstep.frontend.protocol.options import GenerationOptions
from lockstep.frontend.protocol.request import Conversation, GenerationRequest
from lockstep.frontend.served_model import ServedModel
from lockstep.frontend.tenants import ANONYMOUS, Tenant
from lockstep.frontend.text.output import OutputProcessor, OutputSettings
from lockstep.frontend.text.reasoning import open_text_reasoning, reasoning_params
from lockstep.frontend.text.stop_strings import HiddenStops
from lockstep.frontend.text.think_tags import END_THINK
from lockstep.frontend.tools.plan import ANSWER, OutputPlan, plan_output
from lockstep.frontend.tools.rules import Rules
from lockstep.ranks.leader.protocol import EngineReady
from lockstep.scheduler.reasoning import ReasoningParams, ReasoningStage
from lockstep.scheduler.request import ErrorCode, Request, SamplingParams, Tenancy, validate_request

# This bounds the size of a response. It counts every alternative of every token of every choice.
MAX_LOGPROBS = 1_000_000
MAX_ROUTED_EXPERTS = 1 << 26  # Of the prompts. An answer's come only as fast as its tokens.


@dataclass
class PreparedRequest:
    """A request that lacks only the validation of its grammar."""

    prompts: list[Request]  # One for each prompt, without an id or a grammar.
    n: int
    plan: OutputPlan
    settings: OutputSettings

    def choices(self, generation_id: str, grammar: str | None) -> list[OutputProcessor]:
        choices: list[OutputProcessor] = []
        for prompt in self.prompts:
            for number in range(self.n):
                # A prompt's choices have consecutive seeds, which wrap round in 64 signed bits.
                seed = (prompt.sampling.seed + number + 2**63) % 2**64 - 2**63
                sampling = replace(prompt.sampling, seed=seed, grammar=grammar)
                request_id = f"{generation_id}-{len(choices)}"
                request = replace(prompt, id=request_id, parent=generation_id, sampling=sampling)
                choices.append(OutputProcessor(len(choices), request, self.settings))
        return choices


class _Chat(NamedTuple):
    prompt: str
    plan: OutputPlan
    reasoning: ReasoningParams | None
    settings: OutputSettings


class Preprocessor:
    def __init__(
        self,
        model: ServedModel,
        limits: EngineReady,
        tenant: Tenant = ANONYMOUS,
        fairness_id: str = "",
    ) -> None:
        self._model = model
        self._limits = limits
        self._tenant = tenant
        self._tenancy = Tenancy(tenant.label, tenant.weight, fairness_id)

    def prepare(self, request: GenerationRequest) -> PreparedRequest:
        """Validate a request, and render and tokenize its prompts."""
        model, options, given = self._model, request.options, request.input
        one_line = getattr(options.structured_outputs, "disable_any_whitespace", None)
        one_line = model.config.disable_any_whitespace if one_line is None else one_line
        if options.priority and self._limits.scheduling_policy == "fcfs":
            message = "This server has --scheduling-policy fcfs, so `priority` can only be 0."
            raise ApiError(message, param="priority")
        grammar, answer_schema = requested_grammar(request, one_line)
        plan = OutputPlan(grammar)
        sampling = self._sampling_params(request)
        ends = frozenset() if options.ignore_eos else model.eos_tokens
        settings = OutputSettings(
            tokenizer=model.tokenizer,
            stops=HiddenStops(options.stops, model.tokenizer),
            include_stop=options.include_stop_str_in_output,
            keep_special=not options.skip_special_tokens,
            prompt_only=request.max_tokens == 0,
            tool_format=model.tool_format,
            stop_token_ids=frozenset(options.stop_token_ids) - ends,
        )
        if isinstance(given, Conversation):
            prepare = self._prepare_harmony if model.uses_harmony else self._prepare_chat
            text, plan, reasoning, settings = prepare(given, grammar, one_line, settings)
            sampling = replace(sampling, reasoning=reasoning)
            settings = settings._replace(
                call_rules=plan.call_rules, returns_reasoning=given.thinking.returned
            )
            prompts = [self._tokens(model.tokenizer.encode_chat(text), request)]
        else:
            encode = partial(model.tokenizer.encode_in_pieces, add_special=given.add_special_tokens)
            prompts = [
                self._tokens(encode(item) if isinstance(item, str) else [item], request)
                for item in given.items
            ]
        if answer_schema or plan.tool_schemas:
            settings = settings._replace(schemas=SchemaChecks(answer_schema, plan.tool_schemas))
        stop_tokens = settings.stop_token_ids | ends
        templates = [self._template(prompt, sampling, stop_tokens, request) for prompt in prompts]
        _check_logprobs(templates, request)
        self._check_routed_experts(templates, request.n)
        return PreparedRequest(templates, request.n, plan, settings)

    def _prepare_chat(
        self, chat: Conversation, grammar: str | None, one_line: bool, settings: OutputSettings
    ) -> _Chat:
        model, text, stage = self._model, self._render(chat), None
        if model.reasons_in_text:
            text, stage = open_text_reasoning(chat, text)
        is_thinking = stage is ReasoningStage.THINKING
        rules = Rules(model.tokenizer.added_token, one_line, END_THINK if is_thinking else "")
        plan = plan_output(chat, grammar, model.tool_format, rules)
        if is_thinking and grammar and not plan.frame and plan.grammar is grammar:
            plan = plan._replace(frame=rules.source(ANSWER))
        elif plan.grammar and not is_thinking:
            stage = None  # The grammar leaves no room for reasoning, so a tag is the answer's.
        reasoning = reasoning_params(chat, text, model, plan.grammar is not None)
        trims = grammar is None and bool(reasoning or plan.call_rules or stage is not None)
        settings = settings._replace(
            text_reasoning=stage,
            reasons_in_answer=model.reasons_in_answer,
            trims_start=trims and not chat.continue_final_message,
            trims_after_reasoning=trims or is_thinking,
            starts_turn=grammar is None and not chat.continue_final_message,
        )
        return _Chat(text, plan, reasoning, settings)

    def _prepare_harmony(
        self, chat: Conversation, grammar: str | None, one_line: bool, settings: OutputSettings
    ) -> _Chat:
        model = self._model
        rules = Rules(model.tokenizer.added_token, one_line)
        turn = plan_turn(chat, grammar, rules, model.sentence_end_tokens is not None)
        text, reasoning = turn.open(self._render(chat), chat), None
        if turn.channel == "analysis":
            reasoning = reasoning_params(chat, text, model, turn.plan.grammar is not None)
        settings = settings._replace(has_channels=True, starts_in_header=turn.channel != "final")
        return _Chat(text, turn.plan, reasoning, settings)

    def _render(self, conversation: Conversation) -> str:
        # Rendering takes time, and each message will take a token at least.
        if len(conversation.messages) > self._limits.max_seq_len:
            raise self._too_long(f"{len(conversation.messages)} messages")
        return self._model.chat.render(conversation)

    def _tokens(self, pieces: Iterable[list[int]], request: GenerationRequest) -> list[int]:
        """Join and truncate a prompt's tokens. It stops as soon as they are known not to fit."""
        keep = self._tokens_to_keep(request)
        keeps_end = keep is not None and request.options.truncation_side == "left"
        tokens: list[int] = []
        for piece in pieces:
            tokens += piece
            if keep is None and len(tokens) > self._limits.max_seq_len:
                raise self._too_long(f"at least {len(tokens)} tokens")
            if keep is not None and len(tokens) > keep:
                if not keeps_end:
                    return tokens[:keep]
                del tokens[:-keep]
        return tokens

    def _tokens_to_keep(self, request: GenerationRequest) -> int | None:
        keep, context = request.options.truncate_prompt_tokens, self._limits.max_seq_len
        if keep == 0:
            message = "`truncate_prompt_tokens` must be -1, or at least 1."
            raise ApiError(message, param="truncate_prompt_tokens")
        if keep == -1:
            return max(context - (request.max_tokens or 1), 1)
        return keep and min(keep, context)

    def _check_routed_experts(self, templates: list[Request], n: int) -> None:
        layers, top_k, _ = self._limits.routed_experts or (0, 0, "")
        count = n * sum(len(template.prompt) for template in templates) * layers * top_k
        if count > MAX_ROUTED_EXPERTS:
            raise ApiError(
                f"The prompts of these choices have {count} routed experts to return, and the "
                f"limit is {MAX_ROUTED_EXPERTS}. Lower n, or send fewer prompts at once."
            )

    def _too_long(self, size: str) -> ApiError:
        return ApiError(
            f"This model's maximum context length is {self._limits.max_seq_len} tokens, and the "
            f"prompt has {size}. Shorten the prompt.",
            code=ErrorCode.CONTEXT_LENGTH.value,
        )

    def _sampling_params(self, request: GenerationRequest) -> SamplingParams:
        options = request.options
        return SamplingParams(
            temperature=0.0 if self._model.config.force_greedy else options.temperature,
            # A `top_p` of 0 keeps only the likeliest token.
            top_p=options.top_p or 1.0,
            top_k=max(options.top_k, 0) if options.top_p else 1,
            min_p=options.min_p,
            seed=secrets.randbits(63) if options.seed is None else options.seed,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            repetition_penalty=options.repetition_penalty,
            logit_bias={int(token): bias for token, bias in options.logit_bias.items()},
            min_tokens=options.min_tokens,
            bad_words=self._bad_words(options) + options.bad_words_ids,
            allowed_token_ids=options.allowed_token_ids,
            logprobs=request.logprobs,
            prompt_logprobs=request.prompt_logprobs,
            digests=request.receipt,
        )

    def _bad_words(self, options: GenerationOptions) -> list[list[int]]:
        """Return each word's tokens, as they are at the start of a line and after a space."""
        words = (word.lstrip(" ") or word for word in options.bad_words)
        encode = self._model.tokenizer.encode_part
        runs = (encode(form) for word in words for form in (word, f" {word}"))
        return [run for run in runs if run]

    def _template(
        self,
        prompt: list[int],
        sampling: SamplingParams,
        stop_tokens: frozenset[int],
        request: GenerationRequest,
    ) -> Request:
        """Return the request that all choices of a prompt are copies of."""
        options, limits, model = request.options, self._limits, self._model
        default = request.default_max_tokens or model.defaults.max_tokens or limits.max_seq_len
        max_tokens = request.max_tokens
        if max_tokens is None:
            max_tokens = min(default, limits.max_seq_len - len(prompt))
        # The ranks always generate a token.
        max_tokens = max(min(max_tokens, model.defaults.max_tokens_limit or max_tokens), 1)
        owner = "" if model.config.share_prefix_cache else self._tenant.label
        highest = self._tenant.highest_priority
        template = Request(
            id="",
            prompt=prompt,
            max_tokens=max_tokens,
            stop_tokens=stop_tokens,
            sampling=sampling,
            cache_salt=f"{owner}/{options.cache_salt}",
            streamed=options.stream,
            priority=options.priority if highest is None else max(options.priority, highest),
            tenancy=self._tenancy,
        )
        if failure := validate_request(template, limits.vocab_size, limits.max_seq_len):
            raise ApiError.from_failure(failure)
        if options.min_tokens > max_tokens:
            message = (
                f"min_tokens ({options.min_tokens}) is more than the answer may have "
                f"({max_tokens})."
            )
            raise ApiError(message, param="min_tokens")
        return template


def _check_logprobs(templates: list[Request], request: GenerationRequest) -> None:
    count = 0
    for template in templates:
        if request.logprobs is not None:
            count += request.n * (template.max_tokens or 0) * (request.logprobs + 1)
        if request.prompt_logprobs is not None:
            count += request.n * len(template.prompt) * (request.prompt_logprobs + 1)
    if count > MAX_LOGPROBS:
        raise ApiError(
            f"This asks for up to {count} log-probabilities, and the limit is "
            f"{MAX_LOGPROBS}. Lower max_tokens, n, or the number of alternatives."
        )
