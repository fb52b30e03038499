"""Answers requests, whether they came over HTTP, from a file or from the command line."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import structlog

from lockstep.frontend.engine_client import EngineClient
from lockstep.frontend.errors import ApiError
from lockstep.frontend.grammar.validator import GrammarValidator
from lockstep.frontend.http.body import Body, parse_body
from lockstep.frontend.metrics import Metrics
from lockstep.frontend.openai.requests import prepare_chat, prepare_completion
from lockstep.frontend.openai.schema import ChatRequest, CompletionRequest
from lockstep.frontend.openai.serialize import Generation
from lockstep.frontend.served_model import ServedModel
from lockstep.frontend.text.output import Delta

log = structlog.get_logger()

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


class Service:
    """Runs chat and completion requests on the ranks.

    `prepare` turns a request into a `Generation`, which `stream` or `full_response` then runs.
    """

    def __init__(self, engine: EngineClient, model: ServedModel, log_requests: bool) -> None:
        self.engine = engine
        self.model = model
        self.metrics = Metrics(engine, model.names[0], model.expert_metrics)
        self._validator = GrammarValidator(model)
        self._log = log.info if log_requests else log.debug

    def check_model(self, name: str | None) -> None:
        """Raise an ApiError unless this model is served and ready. None means the served model."""
        if name is not None and name not in self.model.names:
            message = f"This server serves `{self.model.names[0]}`; `{name}` does not exist."
            raise ApiError(message, 404, code="model_not_found", param="model")
        self.engine.check_available()

    def parse(self, fields: dict[str, Any], body_type: type[Body]) -> Body:
        """Convert a request's JSON to `body_type`, with the checkpoint's defaults filled in."""
        body = parse_body(fields, body_type, self.model.defaults)
        self.check_model(fields.get("model"))
        return body

    async def prepare(self, route: str, fields: dict[str, Any]) -> Generation:
        """Validate and tokenize a request to CHAT or COMPLETIONS. Nothing is submitted yet."""
        context = self.model, self.engine.limits, self._validator
        if route == CHAT:
            return await prepare_chat(self.parse(fields, ChatRequest), *context)
        return await prepare_completion(self.parse(fields, CompletionRequest), *context)

    async def stream(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        """Submit a generation, and yield what each step adds to each of its choices.

        Closing the generator early aborts the choices that are still running.
        """
        running = {choice.request.id: choice for choice in generation.choices}
        outputs = self.engine.submit([choice.request for choice in generation.choices])
        end_reason = "abort"
        try:
            while running:
                output = await outputs.get()
                if not (choice := running.get(output.request_id)):
                    continue  # This choice has met a stop string, and its abort is on its way.
                if output.failure:
                    end_reason = output.failure.code.value
                    raise ApiError.from_failure(output.failure)
                delta = choice.process(output)
                prompt_tokens = len(choice.request.prompt) if delta.first else 0
                self.metrics.count(prompt_tokens, len(delta.tokens), delta.finish_reason)
                if delta.finish_reason:
                    # Rank 0 does not see stop strings, so it may still be running this choice.
                    self.engine.abort(output.request_id, answered=True)
                    del running[output.request_id]
                    if not running:
                        end_reason = delta.finish_reason
                yield delta
        finally:
            for request_id in running:
                self.engine.abort(request_id)
            self._log(
                "request ended",
                request=generation.id,
                reason=end_reason,
                prompt_tokens=generation.num_prompt_tokens,
                completion_tokens=generation.num_completion_tokens,
            )

    async def full_response(self, generation: Generation) -> dict[str, Any]:
        """Run a generation to its end, and return the body of a response that is not streamed."""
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
        choices = [merged[index] for index in sorted(merged)]
        if any(choice.logprobs or choice.prompt_logprobs for choice in choices):
            # Decoding the tokens of many log-probabilities would block the event loop.
            return await asyncio.to_thread(generation.full_response, choices)
        return generation.full_response(choices)
