"""Makes one sequence's masks for a step, within the time that the step has left for grammars."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lockstep.ranks.sampling.constraints import Constraints
from lockstep.ranks.sampling.grammar import MAX_MASK_SECONDS, GrammarError, PutOff
from lockstep.ranks.sampling.mask_thread import MaskClock
from lockstep.ranks.sampling.token_limits import NoTokenLeft
from lockstep.scheduler.request import ErrorCode, Failure
from lockstep.scheduler.sequence import Sequence

# What a mask may take for free. A JSON schema's usually takes a tenth of it or less.
FREE_SECONDS_PER_MASK = 0.001
# Once a step's masks have taken this much more than their free time, the rest are put off.
MAX_STEP_SECONDS = 0.2

# Why the row after a job's masks got none. None if all that matter got one.
Outcome = Failure | type[PutOff] | None


@dataclass
class MaskJob:
    """The masks of one entry of the plan."""

    index: int  # In the plan.
    offset: int  # The key of its first row, in `StepMasks.by_row`.
    sequence: Sequence
    constraints: Constraints
    drafts: list[int]
    masks: list[bytes | None] = field(default_factory=list)  # For as many rows as are done.

    def fill(self, check_time: Callable[[], None] = lambda: None) -> Outcome:
        detector = self.sequence.loop_detector
        banned = detector.banned if detector else {}
        try:
            for mask in self.constraints.masks(self.drafts, banned, check_time):
                bits = None if mask is None else np.packbits(mask, bitorder="little").tobytes()
                self.masks.append(bits)
        except PutOff:
            return PutOff
        except GrammarError as error:
            return cannot_go_on(str(error))
        except NoTokenLeft as error:
            return Failure(ErrorCode.INVALID_PROMPT, str(error))
        return None


@dataclass
class StepBudget:
    seconds_left: float = MAX_STEP_SECONDS

    def fill(self, job: MaskJob, clock: MaskClock) -> tuple[Outcome, float | None]:
        """Also returns by how much the masks exceeded their free time, or None if none began."""
        if self.seconds_left <= 0:
            return PutOff, None
        began = time.thread_time()

        def check_time() -> None:
            clock.check()
            # A job that has begun gets time for a whole mask, so some sequence always gets on.
            if time.thread_time() - began > self.seconds_left + MAX_MASK_SECONDS:
                raise PutOff

        outcome = job.fill(check_time)
        excess = time.thread_time() - began - FREE_SECONDS_PER_MASK * len(job.masks)
        self.seconds_left -= max(excess, 0.0)
        return outcome, excess


def cannot_go_on(reason: str) -> Failure:
    return Failure(ErrorCode.INVALID_GRAMMAR, f"The grammar cannot go on: {reason}")
