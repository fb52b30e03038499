"""Tenants' accounts: how much each has been served, and so whose turn it is.

They form a tree. Under each priority are the API keys, and under each key its flows: a flow is a
gateway's fairness id, or else one request with its choices. A row of a prompt counts as one token,
and so does a step in a slot.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter

# In the line, each slot that an account holds counts as this many tokens more. Slots are paid for
# only as they run, so the least served would otherwise take every free one at once.
ADVANCE_TOKENS = 256

_rank = attrgetter("rank")


class Account:
    """Orders its children by fair queueing, with a clock that says what each has been due."""

    def __init__(
        self, parent: "Account | None", name: str, weight: float, turn_length: int, number: int
    ) -> None:
        """A turn is that many admissions, during which the account keeps its place in the line."""
        self.parent, self.name, self.weight, self.turn_length = parent, name, weight, turn_length
        self.children: dict[str, Account] = {}
        self.line: list[Account] = []  # The children that have a sequence ready, first to last.
        self.large: set[Account] = set()  # Those that have more sequences than a turn admits.
        self.members = self.running = self.ready = 0  # Counts of sequences.
        self.served = 0.0  # Tokens, over the weight.
        self.rank = (False, 0.0, number)  # What it is filed under in its parent's line.
        self._clock = self._children_weight = 0.0
        self._settled_at = 0
        self._turn_left, self._turn_place = 0, 0.0

    @property
    def place(self) -> float:
        return self.served + ADVANCE_TOKENS * self.running / self.weight

    def path(self) -> Iterator["Account"]:
        """Yield the accounts from the root down to this one."""
        if self.parent:
            yield from self.parent.path()
        yield self

    def child(self, name: str, weight: float, turn_length: int, number: int) -> "Account":
        if name not in self.children:
            self.children[name] = Account(self, name, weight, turn_length, number)
            self._children_weight += weight
        return self.children[name]

    def settle(self, step: int, tokens: int = 0) -> None:
        """Charge the steps that its sequences have spent in slots, and `tokens` more."""
        tokens += self.running * (step - self._settled_at)
        self._settled_at = step
        self.served += tokens / self.weight
        if self.children:
            self._clock += tokens / self._children_weight

    def count(self, members: int = 0, running: int = 0, ready: int = 0) -> None:
        """Change its counts. It and its parent must be settled."""
        was_ready = self.ready > 0
        self.members += members
        self.running += running
        self.ready += ready
        if not (parent := self.parent):
            return
        if was_ready:
            del parent.line[bisect_left(parent.line, self.rank, key=_rank)]
        elif self.ready and not self._turn_left:  # It gets no credit for having asked for less.
            self.served = max(self.served, parent._clock)
        if self.ready:
            place = self._turn_place if self._turn_left else self.place
            self.rank = self.running >= self.turn_length, place, self.rank[2]
            insort(parent.line, self, key=_rank)
        (parent.large.add if self.members > self.turn_length else parent.large.discard)(self)
        if not self.members:
            parent._children_weight -= parent.children.pop(self.name).weight

    def take_turn(self) -> None:
        """Note an admission. The clock follows it, so that no debt outlasts the contention."""
        if not self._turn_left:
            self._turn_left, self._turn_place = self.turn_length, self.place
            if self.parent:
                self.parent._clock = max(self.parent._clock, self.served)
        self._turn_left -= 1

    def note_preemption(self) -> None:
        """End its turn, unless it is losing its last slot. Then it has its old place again."""
        self._turn_left = int(self.running == 1)

    def is_owed_by(self, other: "Account") -> bool:
        """Whether a sibling must give up a slot: it holds twice what this one may claim.

        With that margin, the sibling cannot claim the slot back.
        """
        if self.running and self.place >= other.place:
            return False
        claim = min(self.members, max(self.turn_length, self.running + 1))
        return other.running > 1 and other.running / other.weight >= 2 * claim / self.weight
