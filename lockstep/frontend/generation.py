"""One request, from token ids to pieces of text."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

import structlog

from lockstep.frontend.engine import Engine
from lockstep.frontend.errors import ApiError
from lockstep.frontend.metrics import Metrics
from lockstep.frontend.schema import Parameters
from lockstep.frontend.text import Detokenizer, StopStrings
from lockstep.frontend.tokenizer import Tokenizer
from scheduler.request import Request, Sampling

log = structlog.get_logger()


@dataclass(slots=True)
class Piece:
    """What one step added. Text, token ids and usage all end at the same token."""

    text: str
    tokens: list[int]
    cached_tokens: int
    finish: str | None


@dataclass
class Generator:
    engine: Engine
    tokenizer: Tokenizer
    metrics: Metrics

    async def pieces(
        self, request_id: str, prompt: list[int], max_tokens: int | None, parameters: Parameters
    ) -> AsyncGenerator[Piece, None]:
        seed = secrets.randbits(63) if parameters.seed is None else parameters.seed
        eos = frozenset() if parameters.ignore_eos else self.tokenizer.eos_tokens
        sampling = Sampling(parameters.temperature, parameters.top_p, seed)
        request = Request(request_id, prompt, max_tokens, eos, sampling)
        detokenizer, stops = Detokenizer(self.tokenizer.decode), StopStrings(parameters.stops)
        produced, ending = 0, "abort"
        try:
            async with aclosing(self.engine.run(request)) as outputs:
                async for output in outputs:
                    piece = Piece("", [], output.cached_tokens, output.finish)
                    for token in output.tokens:
                        piece.tokens.append(token)
                        piece.text += "" if token in eos else stops.push(detokenizer.push(token))
                        if stops.stopped:
                            break
                    if output.finish and not stops.stopped:
                        piece.text += stops.push(detokenizer.rest()) + stops.held
                    if stops.stopped:
                        piece.finish = "stop"
                        self.engine.abort(request_id, answered=True)
                    self.metrics.count(
                        0 if produced else len(prompt), len(piece.tokens), piece.finish
                    )
                    produced += len(piece.tokens)
                    ending = piece.finish or ending
                    yield piece
                    if piece.finish:
                        return
        except ApiError as error:
            ending = error.code or "error"
            raise
        finally:
            log.info(
                "request ended",
                request=request_id,
                reason=ending,
                prompt_tokens=len(prompt),
                completion_tokens=produced,
            )
