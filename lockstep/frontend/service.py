"""Answers requests, whether they came over HTTP, from a file or from the command line."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import structlog

from lockstep.frontend.engine_client import Engine
from lockstep.frontend.errors import ApiError
from lockstep.frontend.grammar.validator import Vetting
from lockstep.frontend.http.body import Body, parse
from lockstep.frontend.metrics import Metrics
from lockstep.frontend.openai.requests import prepare_chat, prepare_completion
from lockstep.frontend.openai.schema import ChatRequest, CompletionRequest
from lockstep.frontend.openai.serialize import Reply
from lockstep.frontend.served_model import Profile
from lockstep.frontend.text.output import Delta

log = structlog.get_logger()

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


class Service:
    def __init__(self, engine: Engine, profile: Profile, log_requests: bool) -> None:
        self.engine = engine
        self.profile = profile
        self.metrics = Metrics(engine, profile.names[0])
        self._vetting = Vetting(profile)
        self._log = log.info if log_requests else log.debug

    def check_model(self, name: str | None) -> None:
        if name is not None and name not in self.profile.names:
            message = f"This server serves `{self.profile.names[0]}`; `{name}` does not exist."
            raise ApiError(message, 404, "model_not_found", "model")
        self.engine.check_available()

    def parse(self, fields: dict[str, Any], kind: type[Body]) -> Body:
        body = parse(fields, kind, self.profile.defaults)
        self.check_model(fields.get("model"))
        return body

    async def prepare(self, route: str, fields: dict[str, Any]) -> Reply:
        context = self.profile, self.engine.limits, self._vetting
        if route == CHAT:
            return await prepare_chat(self.parse(fields, ChatRequest), *context)
        return await prepare_completion(self.parse(fields, CompletionRequest), *context)

    async def deltas(self, reply: Reply) -> AsyncGenerator[Delta, None]:
        """Closing this early aborts the choices that are still running."""
        running = {choice.request.id: choice for choice in reply.choices}
        outputs = self.engine.submit([choice.request for choice in reply.choices])
        ending = "abort"
        try:
            while running:
                output = await outputs.get()
                if not (choice := running.get(output.request_id)):
                    continue  # It has met a stop string.
                if output.failure:
                    ending = output.failure.code.value
                    raise ApiError.of(output.failure)
                delta = choice.read(output)
                prompt_tokens = len(choice.request.prompt) * delta.first
                self.metrics.count(prompt_tokens, len(delta.tokens), delta.finish)
                if delta.finish:
                    self.engine.abort(running.pop(output.request_id).request.id, answered=True)
                    ending = ending if running else delta.finish
                yield delta
        finally:
            for request in running:
                self.engine.abort(request)
            self._log(
                "request ended",
                request=reply.id,
                reason=ending,
                prompt_tokens=sum(len(c.request.prompt) for c in reply.choices[:: reply.body.n]),
                completion_tokens=sum(choice.generated for choice in reply.choices),
            )

    async def whole(self, reply: Reply) -> dict[str, Any]:
        joined: dict[int, Delta] = {}
        async with aclosing(self.deltas(reply)) as deltas:
            async for delta in deltas:
                if delta.first:
                    joined[delta.index] = delta
                else:
                    joined[delta.index].extend(delta)
                if delta.rewound_to:
                    choice = reply.choices[delta.index]
                    joined[delta.index] = choice.reread(joined[delta.index], delta.rewound_to)
        choices = [joined[index] for index in sorted(joined)]
        if any(choice.scores or choice.prompt_scores for choice in choices):
            return await asyncio.to_thread(reply.whole, choices)  # Spelling them out can take long.
        return reply.whole(choices)
