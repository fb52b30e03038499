"""Answers requests, whether they came over HTTP, from a file or from the command line."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from lockstep.config import FrontendConfig
from lockstep.frontend.access_log import log_access
from lockstep.frontend.anthropic.messages import MessagesEndpoint
from lockstep.frontend.control.controller import Controller
from lockstep.frontend.control.routes import ControlRoute, ControlRoutes
from lockstep.frontend.engine_client import EngineClient
from lockstep.frontend.errors import ApiError
from lockstep.frontend.generation import Generation
from lockstep.frontend.grammar.validator import GrammarValidator
from lockstep.frontend.http.body import check_structure, parse_json_object, too_deep
from lockstep.frontend.metrics import Metrics
from lockstep.frontend.openai.chat import ChatEndpoint
from lockstep.frontend.openai.completions import CompletionsEndpoint
from lockstep.frontend.openai.responses.endpoint import ResponsesEndpoint
from lockstep.frontend.openai.responses.store import ResponseStore
from lockstep.frontend.openai.token_ids import TokenEndpoint
from lockstep.frontend.preprocess import PreparedRequest, Preprocessor
from lockstep.frontend.protocol.endpoint import Endpoint, Reply
from lockstep.frontend.protocol.events import Delta
from lockstep.frontend.protocol.options import Json, Parameters
from lockstep.frontend.protocol.parameters import Body, ParameterParser
from lockstep.frontend.protocol.request import REST_OF_CONTEXT
from lockstep.frontend.receipts.reading import read_claims
from lockstep.frontend.receipts.verifier import Status, Verifier
from lockstep.frontend.served_model import ServedModel
from lockstep.frontend.submission import ServedBy, Submission
from lockstep.frontend.tenants import ANONYMOUS, Tenant
from lockstep.frontend.text.output import OutputProcessor
from lockstep.frontend.token_trace import TokenTrace
from lockstep.frontend.workers import MAX_SMALL_BYTES, Workers
from lockstep.scheduler.request import RequestOutput

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
TOKEN_IDS = "/inference/v1/generate"
PYTHON = "LLM.generate"  # No route leads to it.
RETRY_SECONDS = 0.5
MAX_CLAIMS = 4096  # In one request to verify.
LOGPROB_BYTES = 64  # About what one log-probability takes in a reply.

Result = TypeVar("Result")


class Service:
    """Runs the requests of all protocols on the ranks.

    `prepare` turns a request into a `Reply`, which `stream` or `whole_reply` then fills.
    """

    def __init__(self, engine: EngineClient, model: ServedModel, config: FrontendConfig) -> None:
        self.engine = engine
        self.model = model
        self.config = config
        self.controller = Controller(engine, config.enable_weight_updates)
        routes = ControlRoutes(self.controller, engine)
        self.controls = routes.table if config.enable_weight_updates else {}
        self.load_staged = routes.load_staged
        self.metrics = Metrics(engine, self.controller, model.names[0], config.expert_metrics)
        self.store = ResponseStore()
        self._parameters = ParameterParser(model.defaults.parameters, config.strict_parameters)
        self.messages = MessagesEndpoint(self._parameters)
        self._endpoints: dict[str, Endpoint[Any]] = {
            CHAT: ChatEndpoint(can_think=bool(model.reasoning_markers or model.reasons_in_text)),
            COMPLETIONS: CompletionsEndpoint(),
            MESSAGES: self.messages,
            PYTHON: CompletionsEndpoint(REST_OF_CONTEXT),
            TOKEN_IDS: TokenEndpoint(self._parameters),
        }
        self._workers = Workers()
        self._validator = GrammarValidator(model)
        self.verifier = Verifier(engine, self._validator)

    def check_model(self, name: str | None) -> None:
        """Raise an ApiError unless this model is served and ready. None means the served model."""
        if name is not None and name not in self.model.names:
            message = f"This server serves `{self.model.names[0]}`; `{name}` does not exist."
            raise ApiError(message, 404, code="model_not_found", param="model")
        self.engine.state.check_available()

    async def read(
        self, data: bytes, body_type: type[Body], use: Callable[[Body], Result], size: int = 0
    ) -> Result:
        """Parse a request's JSON and pass it to `use`, both on a worker thread."""

        def work() -> Result | ApiError:
            try:
                body = self._parameters.parse(parse_json_object(data), body_type)
                self.check_model(getattr(body, "model", None))
                return use(body)
            except RecursionError:  # References can nest a schema deeper than its JSON is.
                return too_deep("A schema")
            except ApiError as error:
                return error.without_traceback()

        if isinstance(result := await self._workers.run(work, size or len(data)), ApiError):
            raise result
        return result

    async def control(self, route: ControlRoute, data: bytes, query: Json | None = None) -> Json:
        """Carry out a request to one of `controls`. It goes on even if its client leaves."""
        if not self.engine.state.has_started:
            self.engine.state.check_available()
        _, body_type, handle = route

        def parse() -> Parameters:
            fields = parse_json_object(data) if data.strip() not in (b"", b"null") else {}
            return self._parameters.parse((query or {}) | fields, body_type, with_defaults=False)

        return await asyncio.shield(handle(await self._workers.run(parse, len(data))))

    async def prepare(
        self, route: str, data: bytes, tenant: Tenant = ANONYMOUS, fairness_id: str = ""
    ) -> Reply:
        """Validate and tokenize a request to a route that generates. Nothing is submitted yet."""
        endpoint = self._endpoint(route, tenant)

        def use(body: Any) -> tuple[PreparedRequest, str | None, Callable[[Generation], Reply]]:
            request, new_reply = endpoint.parse(body)
            if request.receipt:
                self.verifier.check_options()
            preprocessor = Preprocessor(self.model, self.engine.limits, tenant, fairness_id)
            return preprocessor.prepare(request), request.options.model, new_reply

        size = endpoint.input_size(data)
        prepared, name, new_reply = await self.read(data, endpoint.body_type, use, size)
        plan, limits = prepared.plan, self.engine.limits
        grammar = await self._validator.validate(plan.grammar, limits.vocab_size, plan.frame)
        generation_id = endpoint.id_prefix + uuid.uuid4().hex
        choices = prepared.choices(generation_id, grammar)
        generation = Generation(
            id=generation_id,
            model_name=name or self.model.names[0],
            created=int(time.time()),
            tokenizer=self.model.tokenizer,
            streamed=prepared.prompts[0].streamed,
            n=prepared.n,
            choices=choices,
            traces=[TokenTrace(limits.routed_experts) for _ in choices],
            served_by=self.engine.served_by,
            grammar=(plan.grammar, plan.frame),
        )
        return new_reply(generation)

    async def verify(self, data: bytes, tenant: Tenant, fairness_id: str) -> Json:
        """Answer a request to verify receipts. They are all one flow."""
        self.engine.state.check_available()

        read = partial(read_claims, data, lambda text: check_structure(text.encode(), "The body"))
        if len(claims := await self._workers.run(read, len(data))) > MAX_CLAIMS:
            raise ApiError(f"These are {len(claims)} answers, and the limit is {MAX_CLAIMS}.", 413)
        verify = partial(self.verifier.verify, tenant=tenant, flow=fairness_id or uuid.uuid4().hex)
        results = await self.verifier.verify_all(claims, verify)
        return {"verified": all(r.status is Status.VERIFIED for r in results), "results": results}

    def _endpoint(self, route: str, tenant: Tenant) -> Endpoint[Any]:
        if route == RESPONSES:
            return ResponsesEndpoint(self._parameters, self.store.of(tenant))
        return self._endpoints[route]

    async def stream(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        """Submit a generation, and yield what each step adds to each of its choices.

        Closing the generator early aborts the choices that are still running.
        """
        running = {choice.request.id: choice for choice in generation.choices}
        submission = Submission([choice.request for choice in generation.choices], generation.n)
        self.engine.submit(submission)
        end_reason = "abort"
        try:
            while running:
                for output, served_by in await submission.read():
                    if not (choice := running.get(output.request_id)):
                        continue  # This choice has met a stop string, and its abort is on its way.
                    delta = self._process(generation, choice, output, served_by)
                    if finish := delta.finish:
                        del running[output.request_id]
                        await self._end_choice(choice)
                        end_reason = end_reason if running else finish.reason
                    yield delta
        except ApiError as error:
            end_reason = error.log_code
            raise
        finally:
            for request_id in running:
                self.engine.abort(request_id)
            log_access(
                "request ended",
                request=generation.id,
                reason=end_reason,
                prompt_tokens=generation.num_prompt_tokens,
                completion_tokens=generation.num_completion_tokens,
            )

    def _process(
        self, generation: Generation, choice: OutputProcessor, output: RequestOutput, by: ServedBy
    ) -> Delta:
        if output.failure:
            raise ApiError.from_failure(output.failure)
        delta = choice.process(output)
        if output.tokens:
            generation.served_by = by
        if output.routed_experts or output.digests or by.weight_version is not None:
            generation.traces[choice.index].add(output, len(delta.tokens), by)
        prompt_tokens = len(choice.request.prompt) if delta.first else 0
        self.metrics.count(prompt_tokens, len(delta.tokens), delta.finish_reason)
        return delta

    async def _end_choice(self, choice: OutputProcessor) -> None:
        # Rank 0 does not see stop strings, so it may still be running this choice.
        self.engine.abort(choice.request.id, answered=True)
        if schemas := choice.settings.schemas:
            for check in schemas.due(choice.events):
                await self._validator.check_answer(check, self.engine.limits.vocab_size)

    async def whole_reply(self, reply: Reply) -> Json:
        """Run a generation to its end, and return the body of a response that is not streamed."""
        choices = await self.run_to_end(reply.generation)
        return await self.word(partial(reply.whole, choices), choices)

    async def run_to_end(self, generation: Generation) -> list[Delta]:
        """Return one delta for each choice, which holds all of it."""
        merged: dict[int, Delta] = {}
        async with aclosing(self.stream(generation)) as deltas:
            async for delta in deltas:
                if delta.first:
                    merged[delta.index] = delta
                else:
                    merged[delta.index].extend(delta)
                if delta.rewound_to:
                    choice = generation.choices[delta.index]
                    merged[delta.index] = choice.rewind(merged[delta.index], delta.rewound_to)
        return [merged[index] for index in sorted(merged)]

    async def word(self, work: Callable[[], Result], deltas: list[Delta]) -> Result:
        """Run `work`, which words these deltas, on a worker if they have many log-probabilities."""
        scored = (each for delta in deltas for each in (delta.logprobs, delta.prompt_logprobs))
        size = LOGPROB_BYTES * sum(len(each) * (len(each[0].top) + 1) for each in scored if each)
        return await self._workers.run(work, size) if size > MAX_SMALL_BYTES else work()


async def when_there_is_room(attempt: Callable[[], Awaitable[Result]]) -> Result:
    """Repeat `attempt` for as long as it finds the queue full. It is for callers that can wait."""
    while True:
        try:
            return await attempt()
        except ApiError as error:
            if error.status != 429:
                raise
        await asyncio.sleep(RETRY_SECONDS)
