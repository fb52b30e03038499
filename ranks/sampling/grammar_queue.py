"""Requests on their way from the front end into the scheduler."""

from concurrent.futures import Future

from ranks.sampling.grammar import Grammar, GrammarCompiler, GrammarError
from ranks.sampling.sampler import Sampler
from scheduler.request import ErrorCode, Failure, Request, RequestOutput

MAX_COMPILING = 256


class Admission:
    def __init__(self, sampler: Sampler, compiler: GrammarCompiler) -> None:
        self.compiling: dict[str, tuple[Request, Future[Grammar]]] = {}
        self._sampler = sampler
        self._compiler = compiler
        self._refusals: list[RequestOutput] = []

    def add(self, request: Request) -> None:
        if request.sampling.grammar is None:
            self.refuse(request, self._sampler.add(request))
        elif len(self.compiling) < MAX_COMPILING:
            self.compiling[request.id] = request, self._compiler.compile(request.sampling.grammar)
        else:
            message = f"{MAX_COMPILING} grammars are waiting to be compiled. Try again shortly."
            self.refuse(request, Failure(ErrorCode.QUEUE_FULL, message))

    def abort(self, request: str) -> None:
        if request in self.compiling:
            self.compiling.pop(request)[1].cancel()

    def admit_compiled(self) -> None:
        for request, future in [pair for pair in self.compiling.values() if pair[1].done()]:
            del self.compiling[request.id]
            try:
                self.refuse(request, self._sampler.add(request, future.result()))
            except GrammarError as error:
                message = f"The grammar or schema cannot be used: {error}"
                self.refuse(request, Failure(ErrorCode.INVALID_GRAMMAR, message))

    def refuse(self, request: Request, failure: Failure | None) -> None:
        if failure:
            self._refusals.append(RequestOutput(request.id, failure=failure))

    def take_refusals(self) -> list[RequestOutput]:
        refusals, self._refusals = self._refusals, []
        return refusals
