"""Follows the sequences that have a grammar: whether it is compiled, and what its masks cost.

A sequence is held in the queue while its grammar is not compiled. If its masks are slow its grammar
is *costly*, and the scheduler charges it for them. Neither changes a token.
"""

from dataclasses import dataclass, field

from lockstep.ranks.sampling.grammar import CompiledGrammar, Grammar
from lockstep.ranks.sampling.grammar_cache import GrammarCache
from lockstep.scheduler.request import ErrorCode, Failure
from lockstep.scheduler.scheduler import Scheduler
from lockstep.scheduler.sequence import Sequence

# A grammar is costly while it has this much debt: time past the free time, less free time unused.
COSTLY_DEBT_SECONDS = 0.05
MAX_DEBT_SECONDS = 0.1


@dataclass
class Shared:
    """What the sequences that have the same grammar share."""

    compiled: CompiledGrammar | None = None
    members: dict[Sequence, Grammar] = field(default_factory=dict)
    debt: float = 0.0
    last_excess: float = 0.0  # By how much its last masks exceeded their free time.
    is_costly: bool = False  # As the scheduler was last told.


class GrammarTracker:
    def __init__(self, scheduler: Scheduler, cache: GrammarCache) -> None:
        self._scheduler = scheduler
        self._cache = cache
        self._by_source: dict[str, Shared] = {}

    def add(self, sequence: Sequence, source: str) -> None:
        if source not in self._by_source:
            self._by_source[source] = Shared()
            self._cache.want(source)
        shared = self._by_source[source]
        shared.members[sequence] = Grammar(shared.compiled)
        if not shared.compiled:
            self._scheduler.hold(sequence)

    def remove(self, sequence: Sequence) -> None:
        if (source := sequence.request.sampling.grammar) is None:
            return
        del self._shared(sequence).members[sequence]
        if not self._by_source[source].members:
            del self._by_source[source]
            self._cache.release(source)

    def grammar(self, sequence: Sequence) -> Grammar:
        return self._shared(sequence).members[sequence]

    def debt(self, sequence: Sequence) -> float:
        return self._shared(sequence).debt

    def before_step(self) -> dict[str, Failure]:
        """Bring the scheduler up to date. Returns by request the grammars that cannot compile."""
        errors = self._cache.update() if self._by_source else {}
        for source, shared in self._by_source.items():
            self._follow_cache(shared, self._cache.get(source))
            was_costly, shared.is_costly = shared.is_costly, shared.debt >= COSTLY_DEBT_SECONDS
            for sequence in shared.members if was_costly or shared.is_costly else ():
                cost = shared.last_excess if shared.is_costly else None
                self._scheduler.queue.set_cost(sequence, cost)
        return {
            sequence.request.id: unusable_grammar(error)
            for source, error in errors.items()
            for sequence in self._by_source[source].members
        }

    def charge(self, sequence: Sequence, excess: float) -> None:
        """Record by how much a sequence's masks in a step exceeded their free time."""
        shared = self._shared(sequence)
        shared.debt = min(max(shared.debt + excess, 0.0), MAX_DEBT_SECONDS)
        excess = max(excess, 0.0)
        if sequence.num_generated:  # The first mask comes ready-made, so it predicts nothing.
            shared.last_excess = excess
        if shared.debt >= COSTLY_DEBT_SECONDS:
            self._scheduler.queue.charge_time(sequence, excess)

    def put_off(self, sequence: Sequence) -> None:
        """Preempt a sequence that got no mask. Its grammar is costly until its masks say not."""
        shared = self._shared(sequence)
        shared.debt = max(shared.debt, COSTLY_DEBT_SECONDS)
        self._scheduler.preempt(sequence)

    def abandon(self, sequence: Sequence) -> None:
        """Leave a sequence's `Grammar` to a thread that is stuck in it, with the lexer's lock."""
        shared = self._shared(sequence)
        assert shared.compiled
        shared.compiled.spoiled = True
        shared.members[sequence] = Grammar(shared.compiled)

    def _shared(self, sequence: Sequence) -> Shared:
        return self._by_source[sequence.request.sampling.grammar or ""]

    def _follow_cache(self, shared: Shared, compiled: CompiledGrammar | None) -> None:
        if compiled is shared.compiled:
            return
        shared.compiled = compiled
        for sequence, grammar in shared.members.items():
            grammar.use(compiled)
            (self._scheduler.queue.release if compiled else self._scheduler.hold)(sequence)
        if compiled:
            shared.last_excess = compiled.first_mask_seconds
            shared.debt = min(shared.debt + compiled.first_mask_seconds, MAX_DEBT_SECONDS)


def unusable_grammar(reason: str) -> Failure:
    return Failure(ErrorCode.INVALID_GRAMMAR, f"The grammar or schema cannot be used: {reason}")
