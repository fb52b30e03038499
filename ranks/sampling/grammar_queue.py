"""Holds requests while their grammars compile, so that no step waits for a grammar."""

from collections.abc import Iterator
from concurrent.futures import Future

from ranks.sampling.grammar import Grammar, GrammarCompiler, GrammarError
from scheduler.request import ErrorCode, Failure, Request

MAX_COMPILING = 256


class GrammarQueue:
    def __init__(self, compiler: GrammarCompiler | None) -> None:
        self._compiler = compiler
        self._compiling: dict[str, tuple[Request, Future[Grammar]]] = {}

    def __len__(self) -> int:
        return len(self._compiling)

    def add(self, request: Request, source: str) -> Failure | None:
        """Start to compile the request's grammar, or return why it is refused."""
        if self._compiler is None:
            return _invalid("the engine was started without a tokenizer")
        if len(self._compiling) >= MAX_COMPILING:
            message = f"{MAX_COMPILING} grammars are waiting to be compiled. Try again shortly."
            return Failure(ErrorCode.QUEUE_FULL, message)
        self._compiling[request.id] = request, self._compiler.compile(source)
        return None

    def abort(self, request_id: str) -> None:
        if request_id in self._compiling:
            _, future = self._compiling.pop(request_id)
            future.cancel()

    def take_finished(self) -> Iterator[tuple[Request, Grammar | Failure]]:
        """Remove and yield each request whose grammar has compiled, or has failed to."""
        for request, future in list(self._compiling.values()):
            if future.done():
                del self._compiling[request.id]
                yield request, _outcome(future)


def _outcome(future: Future[Grammar]) -> Grammar | Failure:
    try:
        return future.result()
    except GrammarError as error:
        return _invalid(str(error))


def _invalid(reason: str) -> Failure:
    return Failure(ErrorCode.INVALID_GRAMMAR, f"The grammar or schema cannot be used: {reason}")
