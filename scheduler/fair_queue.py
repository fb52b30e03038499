"""Who goes next: which waiting sequence starts, whose prompt gets rows, and who gives way."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count, islice
from operator import attrgetter

import numpy as np

from lockstep.scheduler.accounts import Account
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.sequence import NO_SLOT, Sequence

# A flow's turn admits one slot in this many. So a request's few choices start together, and share
# their prompt's blocks.
TURN_SHARE = 4
# A prompt may pass the first in the queue if it is among this many flows.
MAX_CANDIDATES = 16
# This often, the oldest sequence that waits behind a better priority is given that priority.
AGING_STEPS = 256
# The host's time that all costly sequences may add to a step on average: beside others, and alone.
SHARED_STEP_SECONDS, OWN_STEP_SECONDS = 0.01, 0.1
SECONDS_PER_TOKEN = 0.001  # On an account.
COSTLY_FLOW = ""  # All costly sequences of a key are one flow, and no other has this name.

_arrival = attrgetter("arrival")
Urgency = tuple[int, bool, float, int]


class FairQueue:
    """Follows every sequence from `add` to `remove`. It waits, is held, or runs.

    A sequence that is held counts as waiting, but others pass it until it is released. Unless the
    policy is `fair`, all sequences of a priority have one account, and so go by their arrival.

    A sequence is *costly* if its tokens take rank 0's host so long that the whole step waits.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.num_waiting = 0
        self.preempted_tokens = 0
        # The seconds that each costly sequence's next token should take, in the order of turns.
        self.costly: dict[Sequence, float] = {}
        self._credit = 0.0  # The time that they may take. It is negative after too much.
        self._may_start_costly = False
        self._is_fair = config.scheduling_policy == "fair"
        self._turn_length = max(config.total_slots // TURN_SHARE, 1)
        self._priorities: dict[int, Account] = {}
        self._flows: dict[Sequence, Account] = {}
        self._ready: dict[Account, list[Sequence]] = {}  # For each flow, in the order of arrival.
        self._held: set[Sequence] = set()
        self._contending: set[Account] = set()  # Those that both run and wait.
        self._numbers = count()
        self._step = 0
        self._oldest_passed: Sequence | None = None

    @property
    def has_ready(self) -> bool:
        return bool(self._ready)

    def add(self, sequence: Sequence) -> None:
        request, number = sequence.request, next(self._numbers)
        root = self._priorities.setdefault(sequence.priority, Account(None, "", 1, 1, number))
        root.settle(self._step)
        if self._is_fair:
            key = root.child(request.tenancy.key, request.tenancy.weight, 1, number)
            key.settle(self._step)
            flow = COSTLY_FLOW if sequence in self.costly else request.flow
            self._flows[sequence] = key.child(flow, 1, self._turn_length, number)
        else:
            self._flows[sequence] = root.child("", 1, 1, number).child("", 1, 1, number)
        self._join(sequence, members=1)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence. If it runs, it must still have its slot."""
        if sequence.slot == NO_SLOT:
            self._leave(sequence, members=-1)
        else:
            self._count(sequence, members=-1, running=-1)
        del self._flows[sequence]
        self.costly.pop(sequence, None)
        if not self._priorities[sequence.priority].members:
            del self._priorities[sequence.priority]

    def start(self, sequence: Sequence) -> None:
        for account in self._flows[sequence].path():
            account.settle(self._step)
            account.take_turn()
        self._may_start_costly &= sequence not in self.costly
        self._leave(sequence, running=1)

    def requeue(self, sequence: Sequence) -> None:
        self._flows[sequence].note_preemption()
        self._join(sequence, running=-1)

    def hold(self, sequence: Sequence) -> None:
        if sequence not in self._held:
            self._held.add(sequence)
            self._unfile(sequence)
            self._count(sequence, ready=-1)

    def release(self, sequence: Sequence) -> None:
        if sequence in self._held:
            self._held.remove(sequence)
            self._file(sequence)
            self._count(sequence, ready=1)

    def charge(self, sequence: Sequence, tokens: int) -> None:
        self._count(sequence, tokens=tokens)

    def charge_time(self, sequence: Sequence, seconds: float) -> None:
        """Charge the time that the host has spent on a costly sequence."""
        self._credit -= seconds
        self.charge(sequence, int(seconds / SECONDS_PER_TOKEN))

    def set_cost(self, sequence: Sequence, seconds: float | None) -> None:
        """Say what a costly sequence's next token should take, or with None that it is not one."""
        if (seconds is not None) != (sequence in self.costly):
            self._refile(sequence, sequence.priority, seconds)
        elif seconds is not None:
            self.costly[sequence] = seconds

    def take_turns(self, is_decoding: np.ndarray) -> list[Sequence]:
        """Give the step's time to costly sequences that decode. Returns those that must rest."""
        has_others = len(self._flows) > len(self.costly.keys() | self._held)
        allowance = SHARED_STEP_SECONDS if has_others else OWN_STEP_SECONDS
        seconds_left = self._credit = min(self._credit + allowance, allowance)
        self._may_start_costly, resting = seconds_left > 0, []
        for sequence in [s for s in self.costly if s.slot != NO_SLOT and is_decoding[s.slot]]:
            if seconds_left > 0:
                self.costly[sequence] = seconds = self.costly.pop(sequence)
                seconds_left -= seconds
            else:
                resting.append(sequence)
        return resting

    def begin_step(self, step: int) -> None:
        """Bring the accounts up to date. `step` counts the steps that have had any rows."""
        is_new, self._step = step != self._step, step
        for account in self._contending:
            account.settle(step)
            account.count()
        if self._is_fair and is_new and step % AGING_STEPS == 0:
            self._age()

    def candidates(self) -> list[Sequence]:
        """List the sequences that may start now, first to last."""
        most = MAX_CANDIDATES if self._is_fair else 1
        firsts = islice(self._firsts(), most) if self._ready else ()
        return [each for each in firsts if self._may_start_costly or each not in self.costly]

    def urgency(self, sequence: Sequence, rows_left: int) -> Urgency:
        """Return what a prompt's rows are served by, lowest first.

        Under one key a waiting prompt passes a running one only if it is under half as long. So
        equal prompts run one after another, and the later ones find a shared prefix cached.
        """
        waits = sequence.slot == NO_SLOT
        if not self._is_fair:
            return 0, waits, 0.0, sequence.arrival
        key = self._key(sequence)
        key.settle(self._step)
        return sequence.priority, key.running > 0, key.served, rows_left * (1 + waits) + waits

    def unimportance(self, sequence: Sequence) -> tuple[int, float, int, int]:
        """Return what running sequences are preempted by, highest first."""
        flow, key = self._flows[sequence], self._key(sequence)
        surplus = flow.running if flow in key.large else 0
        return sequence.priority, key.running / key.weight, surplus, sequence.arrival

    def debtor(self, sequence: Sequence) -> Account | None:
        """Return the account that must give up a running sequence for a waiting one, if any."""
        if not self._is_fair:
            return None
        worst = max((at for at, root in self._priorities.items() if root.running), default=None)
        if worst is not None and worst > sequence.priority:
            return self._priorities[worst]
        root, key, flow = self._flows[sequence].path()
        for parent, own in ((root, key), (key, flow)):
            largest = max(parent.large, key=lambda a: (a.running / a.weight, a.name), default=None)
            if largest and largest is not own and own.is_owed_by(largest):
                return largest
        return None

    def is_served(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence's flow has another that runs."""
        return self._flows[sequence].running > 0

    def is_charged_to(self, sequence: Sequence, account: Account) -> bool:
        return account in self._flows[sequence].path()

    def _key(self, sequence: Sequence) -> Account:
        key = self._flows[sequence].parent
        assert key
        return key

    def _firsts(self) -> Iterator[Sequence]:
        for priority in sorted(self._priorities):
            for key in self._priorities[priority].line:
                yield from (self._ready[flow][0] for flow in key.line)

    def _age(self) -> None:
        def oldest_passed() -> Sequence | None:
            return min((s for s in self._firsts() if s.priority > best), key=_arrival, default=None)

        best = min(self._priorities, default=0)
        if (sequence := oldest_passed()) and sequence is self._oldest_passed:
            self._refile(sequence, best, self.costly.get(sequence))
        self._oldest_passed = oldest_passed()

    def _refile(self, sequence: Sequence, priority: int, cost: float | None) -> None:
        """Move a sequence to other accounts. It goes on waiting, being held, or running."""
        is_held = sequence in self._held
        self.remove(sequence)
        sequence.priority = priority
        if cost is not None:
            self.costly[sequence] = cost
        self.add(sequence)
        if sequence.slot != NO_SLOT:
            self._leave(sequence, running=1)
        elif is_held:
            self.hold(sequence)

    def _join(self, sequence: Sequence, members: int = 0, running: int = 0) -> None:
        self.num_waiting += 1
        self.preempted_tokens += len(sequence.tokens) if sequence.admission else 0
        self._file(sequence)
        self._count(sequence, members, running, ready=1)

    def _leave(self, sequence: Sequence, members: int = 0, running: int = 0) -> None:
        self.num_waiting -= 1
        self.preempted_tokens -= len(sequence.tokens) if sequence.admission else 0
        if is_ready := sequence not in self._held:
            self._unfile(sequence)
        self._held.discard(sequence)
        self._count(sequence, members, running, ready=-is_ready)

    def _file(self, sequence: Sequence) -> None:
        insort(self._ready.setdefault(self._flows[sequence], []), sequence, key=_arrival)

    def _unfile(self, sequence: Sequence) -> None:
        ready = self._ready[flow := self._flows[sequence]]
        del ready[bisect_left(ready, sequence.arrival, key=_arrival)]
        if not ready:
            del self._ready[flow]

    def _count(
        self,
        sequence: Sequence,
        members: int = 0,
        running: int = 0,
        ready: int = 0,
        tokens: int = 0,
    ) -> None:
        for account in self._flows[sequence].path():
            account.settle(self._step, tokens)
            account.count(members, running, ready)
            contends = account.running and account.ready
            (self._contending.add if contends else self._contending.discard)(account)
