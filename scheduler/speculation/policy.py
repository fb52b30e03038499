"""Chooses how many drafts to verify and to propose in each step, for the most tokens a second."""

import math
from collections import Counter

from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.sequence import Sequence
from lockstep.scheduler.speculation.cost_model import CostModel

# Drafts must promise at least this speed-up, since their gain and their cost are both estimates.
MIN_SPEEDUP = 1.04
# Every sequence in a batch waits for the others' drafts, and so does a request that arrives. So
# drafts may make a batch's step this much slower, or take it to this many seconds, and no more.
MAX_SLOWDOWN, SHORT_STEP_SECONDS = 1.25, 0.2
NUM_BUCKETS = 64
# How fast the acceptance rates follow what happens, and how fast one sequence's offset does.
SHARED_LEARNING_RATE, OWN_LEARNING_RATE = 0.02, 0.1
# Now and then the drafter runs at another depth than seems best, to keep the estimates true.
# Such trials are frequent at first, and in the end cost about this share of the time.
TRIAL_SHARE = 0.01


class DraftPolicy:
    """Weighs each draft's chance of being accepted against what it adds to the step's time.

    An acceptance rate is the chance that a draft is right, given that all before it are. One is
    kept for each bucket. A draft's bucket is its depth, and for the n-gram proposer its depth plus
    the number of drafts offered, which grows with the length of the match.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.cost_model = CostModel()
        self._config = config
        if config.max_proposed:
            self._acceptance = [0.7] * NUM_BUCKETS
        else:
            self._acceptance = [1 - 1.3 / max(bucket - 1, 2) for bucket in range(NUM_BUCKETS)]
        self._samples = [0] * NUM_BUCKETS
        self._trials = self._steps_since_trial = 0

    def learn(self, sequence: Sequence, drafts: list[int], tokens: list[int]) -> None:
        """Compare the sequence's drafts, verified or not, with the tokens that a step gave it."""
        bucket, acceptance = self._first_bucket(len(drafts)), self._acceptance
        for draft, token in zip(drafts, tokens, strict=False):
            right = draft == token
            error = right - acceptance[bucket]
            self._samples[bucket] += 1
            sequence.acceptance_offset += OWN_LEARNING_RATE * (error - sequence.acceptance_offset)
            acceptance[bucket] += max(1 / (self._samples[bucket] + 8), SHARED_LEARNING_RATE) * error
            if not right:
                return
            bucket += 1

    def choose(self, offers: dict[Sequence, int], count: int) -> tuple[dict[Sequence, int], int]:
        """Return how many of the drafts on offer to verify, and how many to propose.

        `count` sequences decode in the step, with or without an offer.
        """
        count, drafted = max(count, 1), list(offers)
        cost = self.cost_model.curve(count)
        # A draft that is less likely than this never pays, however many others come with it.
        candidates = self._candidates(offers, min_chance=cost.growth / 3)
        depth = self._choose_depth(count) if self._config.max_proposed else 0
        passes = self.passes(depth)  # These cost the same whatever is verified.
        max_cost = math.inf
        # A drafter on the ranks has few drafts for a sequence, and has already been paid for.
        if count > 1 and cost.plain_seconds and not self._config.max_proposed:
            max_cost = max(MAX_SLOWDOWN, SHORT_STEP_SECONDS / cost.plain_seconds)

        best_speed, best_count, expected_tokens = MIN_SPEEDUP / cost(1, passes), 0, float(count)
        for num_drafts, (chance, _) in enumerate(candidates, 1):
            expected_tokens += chance
            step_cost = cost(1 + num_drafts / count, passes)
            if step_cost > max_cost:
                break
            speed = expected_tokens / count / step_cost
            if speed > best_speed:
                best_speed, best_count = speed, num_drafts
        return Counter(drafted[index] for _, index in candidates[:best_count]), depth

    def passes(self, depth: int) -> int:
        """Return how many forward passes the drafter takes to propose `depth` drafts."""
        return min(depth, 1) if self._config.block_drafter else depth

    def _first_bucket(self, num_drafts: int) -> int:
        return 0 if self._config.max_proposed else num_drafts

    def _candidates(
        self, offers: dict[Sequence, int], min_chance: float
    ) -> list[tuple[float, int]]:
        """List each draft's chance of being accepted and its sequence's index, likeliest first."""
        candidates = []
        for index, (sequence, num_drafts) in enumerate(offers.items()):
            chance, first = 1.0, self._first_bucket(num_drafts)
            for bucket in range(first, first + num_drafts):
                chance *= min(self._acceptance[bucket] + sequence.acceptance_offset, 0.99)
                if chance < min_chance:
                    break
                candidates.append((chance, index))
        return sorted(candidates, reverse=True)

    def _choose_depth(self, num_sequences: int) -> int:
        cost, max_depth = self.cost_model.curve(num_sequences), self._config.max_proposed
        best_speed, depth, expected_tokens, chance = MIN_SPEEDUP, 0, 1.0, 1.0
        for num_drafts in range(1, max_depth + 1):
            chance *= self._acceptance[num_drafts - 1]
            expected_tokens += chance
            speed = expected_tokens / cost(1 + num_drafts, self.passes(num_drafts))
            if speed > best_speed:
                best_speed, depth = speed, num_drafts

        self._steps_since_trial += 1
        trial_loss = max(best_speed - 1 if depth else cost.pass_cost, 0.2)  # In steps.
        interval = min(math.pow(1.5, min(self._trials, 30)), trial_loss / TRIAL_SHARE)
        if self._steps_since_trial > interval:
            self._trials, self._steps_since_trial = self._trials + 1, 0
            # A step without drafts shows their cost. A deeper one shows the acceptance rate there.
            depth = 0 if depth and self._trials % 2 else min(depth + 1, max_depth)
        return max_depth if depth and self._config.block_drafter else depth
