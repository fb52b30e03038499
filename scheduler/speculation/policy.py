"""Drafting by cost: how many drafts to verify and to propose, for the most tokens a second."""

import math

from scheduler.config import SchedulerConfig
from scheduler.sequence import Sequence
from scheduler.speculation.cost_model import CostModel

MARGIN = 1.04  # A gain must be at least this, since both of its terms are estimates.
LEVELS = 64
# How fast the odds follow what happens: all sequences', and one's own offset from them.
SHARED_RATE, OWN_RATE = 0.02, 0.1
# A drafter that is judged one way is tried the other way now and then: soon at first, and in the
# end so seldom that the trials take about this share of the time.
TRIAL_SHARE = 0.01


class DraftPolicy:
    """A draft's odds are those that it is right if all before it are. They go by its level: its
    depth, and for a lookup how many were offered, which grows with the match."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.costs = CostModel()
        self._config = config
        lookup = [1 - 1.3 / max(level - 1, 2) for level in range(LEVELS)]
        self._odds = [0.7] * LEVELS if config.max_proposed else lookup
        self._seen = [0] * LEVELS
        self._trials = self._since_trial = 0

    def learn(self, sequence: Sequence, tokens: list[int]) -> None:
        """From its drafts, verified or not, and the tokens that came."""
        level, odds = self._first_level(sequence), self._odds
        for draft, token in zip(sequence.drafts, tokens, strict=False):
            right = draft == token
            self._seen[level] += 1
            sequence.acceptance_offset += OWN_RATE * (
                right - odds[level] - sequence.acceptance_offset
            )
            odds[level] += max(1 / (self._seen[level] + 8), SHARED_RATE) * (right - odds[level])
            if not right:
                return
            level += 1

    def choose(self, running: list[Sequence]) -> int:
        """Cut each one's `bought` to the drafts that pay. Returns how many to propose."""
        count = max(len(running), 1)
        cost, odds = self.costs.of(count), self._odds
        offers, least = [], cost.growth / 3  # No worse draft pays, however many come with it.
        for index, sequence in enumerate(running):
            if not sequence.drafts:
                continue
            sequence.drafts_to_verify, chance, first = 0, 1.0, self._first_level(sequence)
            for level in range(first, first + len(sequence.drafts)):
                if (chance := chance * min(odds[level] + sequence.acceptance_offset, 0.99)) < least:
                    break
                offers.append((chance, index))
        offers.sort(reverse=True)
        depth = self._depth(count) if self._config.max_proposed else 0
        # The drafter's passes are paid for whatever is verified.
        best, taken, tokens = MARGIN / cost(1, self.passes(depth)), 0, float(count)
        for drafts, (chance, _) in enumerate(offers, 1):
            tokens += chance
            if (rate := tokens / count / cost(1 + drafts / count, self.passes(depth))) > best:
                best, taken = rate, drafts
        for _, index in offers[:taken]:
            running[index].drafts_to_verify += 1
        return depth

    def passes(self, depth: int) -> int:
        return min(depth, 1) if self._config.block_drafter else depth

    def _first_level(self, sequence: Sequence) -> int:
        return 0 if self._config.max_proposed else len(sequence.drafts)

    def _depth(self, count: int) -> int:
        cost, most = self.costs.of(count), self._config.max_proposed
        best, depth, tokens, chance = MARGIN, 0, 1.0, 1.0
        for drafts in range(1, most + 1):
            chance *= self._odds[drafts - 1]
            tokens += chance
            if (rate := tokens / cost(1 + drafts, self.passes(drafts))) > best:
                best, depth = rate, drafts
        self._since_trial += 1
        loss = max(best - 1 if depth else cost.proposal, 0.2)
        if self._since_trial > min(math.pow(1.5, min(self._trials, 30)), loss / TRIAL_SHARE):
            self._trials, self._since_trial = self._trials + 1, 0
            # Going without shows the cost, and going deeper shows the odds there.
            depth = 0 if depth and self._trials % 2 else min(depth + 1, most)
        return most if depth and self._config.block_drafter else depth
