"""Decides when sequences with a grammar may run, so that their grammars hold up no others.

A sequence is held in the queue while its grammar is not compiled. If its masks are slow its grammar
is *costly*: it then gets no drafts, sits out steps, and gives way to others that need a slot. None
of that changes a token.
"""

from dataclasses import dataclass, field

from lockstep.ranks.sampling.grammar import CompiledGrammar, Grammar
from lockstep.ranks.sampling.grammar_cache import GrammarCache
from lockstep.scheduler.request import ErrorCode, Failure
from lockstep.scheduler.scheduler import Scheduler
from lockstep.scheduler.sequence import NO_SLOT, Sequence

# What a mask may take for free. A JSON schema's usually takes a tenth of it or less.
FREE_SECONDS_PER_MASK = 0.001
# A grammar is costly while it has this much debt: time past the free time, less free time unused.
COSTLY_DEBT_SECONDS = 0.05
MAX_DEBT_SECONDS = 0.1
# What all costly masks may add to a step on average: beside other sequences, and without any.
SHARED_STEP_SECONDS = 0.01
OWN_STEP_SECONDS = 0.1
# However many others wait, costly sequences keep one slot in this many.
COSTLY_SLOT_SHARE = 4


@dataclass(eq=False)
class GrammarGroup:
    """The sequences that have the same grammar."""

    compiled: CompiledGrammar | None = None
    active: dict[Sequence, Grammar] = field(default_factory=dict)  # Running, or free to.
    held: dict[Sequence, Grammar] = field(default_factory=dict)
    debt: float = 0.0
    last_excess: float = 0.0  # By how much its last masks exceeded their free time.

    @property
    def costly(self) -> bool:
        return self.debt >= COSTLY_DEBT_SECONDS


class GrammarPacer:
    def __init__(self, scheduler: Scheduler, cache: GrammarCache) -> None:
        self._scheduler = scheduler
        self._cache = cache
        self._groups: dict[str, GrammarGroup] = {}
        self._group_of: dict[Sequence, GrammarGroup] = {}
        self._credit = 0.0  # The time that costly masks may take. It is negative after too much.
        self._turns: list[Sequence] = []  # Costly ones, with the most overdue first.

    def add(self, sequence: Sequence, source: str) -> None:
        if source not in self._groups:
            self._groups[source] = GrammarGroup()
            self._cache.want(source)
        group = self._group_of[sequence] = self._groups[source]
        group.held[sequence] = Grammar(group.compiled)
        self._scheduler.hold(sequence)

    def remove(self, sequence: Sequence) -> None:
        if (source := sequence.request.sampling.grammar) is None:
            return
        group = self._group_of.pop(sequence)
        del (group.held if sequence in group.held else group.active)[sequence]
        if not (group.held or group.active):
            del self._groups[source]
            self._cache.release(source)

    def grammar(self, sequence: Sequence) -> Grammar:
        return self._group_of[sequence].active[sequence]

    def debt(self, sequence: Sequence) -> float:
        return self._group_of[sequence].debt

    def unusable(self) -> dict[str, Failure]:
        """Return by request the failures of grammars that could not be compiled."""
        errors = self._cache.update() if self._groups else {}
        return {
            sequence.request.id: unusable_grammar(error)
            for source, error in errors.items()
            for sequence in (*self._groups[source].active, *self._groups[source].held)
        }

    def before_step(self) -> tuple[list[Sequence], list[Sequence]]:
        """Hold and release sequences. Returns those that rest, and those that get no drafts."""
        if not self._groups:
            self._turns = []
            return [], []
        costly, num_held_or_costly = [], 0
        for source, group in self._groups.items():
            self._follow_cache(group, self._cache.get(source))
            if group.compiled and group.costly:
                costly += [*group.active, *group.held]
            elif group.compiled:
                for sequence in list(group.held):
                    self._release(sequence)
                continue
            num_held_or_costly += len(group.active) + len(group.held)
        num_others = self._scheduler.num_sequences - num_held_or_costly
        step_seconds = SHARED_STEP_SECONDS if num_others else OWN_STEP_SECONDS
        self._credit = min(self._credit + step_seconds, step_seconds)
        return self._take_turns(self._share_slots(costly, num_others)), self._turns

    def charge(self, sequence: Sequence, excess: float) -> None:
        """Record by how much a sequence's masks in a step exceeded their free time."""
        group = self._group_of[sequence]
        group.debt = min(max(group.debt + excess, 0.0), MAX_DEBT_SECONDS)
        excess = max(excess, 0.0)
        if sequence.num_generated:  # The first mask comes ready-made, so it predicts nothing.
            group.last_excess = excess
        if group.costly:
            self._credit -= excess
            self._scheduler.charge(sequence, int(excess / FREE_SECONDS_PER_MASK))

    def put_off(self, sequence: Sequence) -> None:
        """Preempt a sequence that got no mask. Its grammar is costly until its masks say not."""
        group = self._group_of[sequence]
        group.debt = max(group.debt, COSTLY_DEBT_SECONDS)
        self._hold(sequence)

    def abandon(self, sequence: Sequence) -> None:
        """Leave a sequence's `Grammar` to a thread that is stuck in it, with the lexer's lock."""
        group = self._group_of[sequence]
        assert group.compiled
        group.compiled.spoiled = True
        group.active[sequence] = Grammar(group.compiled)

    def _follow_cache(self, group: GrammarGroup, compiled: CompiledGrammar | None) -> None:
        if compiled is group.compiled:
            return
        group.compiled = compiled
        for grammar in (*group.active.values(), *group.held.values()):
            grammar.use(compiled)
        if compiled:
            group.last_excess = compiled.first_mask_seconds
            group.debt = min(group.debt + compiled.first_mask_seconds, MAX_DEBT_SECONDS)
        else:
            for sequence in list(group.active):
                self._hold(sequence)

    def _share_slots(self, costly: list[Sequence], num_others: int) -> list[Sequence]:
        """Leave costly sequences the slots that the others do not need. Returns those let in."""
        batch_size = self._scheduler.config.total_slots
        slots = max(batch_size - num_others, -(-batch_size // COSTLY_SLOT_SHARE))
        costly.sort(key=lambda each: (each.slot == NO_SLOT, each.priority, each.arrival))
        for place, sequence in enumerate(costly):
            if place >= slots and sequence in self._group_of[sequence].active:
                self._hold(sequence)
        return costly[:slots]

    def _take_turns(self, costly: list[Sequence]) -> list[Sequence]:
        """Let as many costly sequences start or decode as there is time for. Returns the rest."""
        due = dict.fromkeys(
            sequence
            for sequence in costly
            if sequence in self._group_of[sequence].held or self._scheduler.is_decoding(sequence)
        )
        turns = dict.fromkeys(sequence for sequence in self._turns if sequence in due) | due
        seconds_left, chosen, passed_over = self._credit, [], []
        for sequence in turns:
            if seconds_left <= 0:
                passed_over.append(sequence)
                continue
            chosen.append(sequence)
            group = self._group_of[sequence]
            seconds_left -= group.last_excess
            if sequence in group.held:
                self._release(sequence)
        self._turns = passed_over + chosen
        return [sequence for sequence in passed_over if sequence.slot != NO_SLOT]

    def _hold(self, sequence: Sequence) -> None:
        group = self._group_of[sequence]
        group.held[sequence] = group.active.pop(sequence)
        self._scheduler.hold(sequence)

    def _release(self, sequence: Sequence) -> None:
        group = self._group_of[sequence]
        group.active[sequence] = group.held.pop(sequence)
        self._scheduler.release(sequence)


def unusable_grammar(reason: str) -> Failure:
    return Failure(ErrorCode.INVALID_GRAMMAR, f"The grammar or schema cannot be used: {reason}")
