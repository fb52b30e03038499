"""Now and then, a rank's host takes an argmax again, from that rank's shard of the logits.

The device finds each argmax twice, which sees a passing fault. This sees a kernel that is always
wrong in the same way.
"""

from typing import NamedTuple

from torch import Tensor

from lockstep.model.kernels.reference.keys import key_tokens
from lockstep.ranks.crosscheck.verdict import Fault
from lockstep.ranks.runner.model_runner import VerifyOutput
from lockstep.scheduler.step_plan import StepPlan

STEPS_PER_AUDIT = 32


class ArgmaxAudit(NamedTuple):
    entry: int  # Its index in the plan.
    local_logits: Tensor  # These two are on their way to the host.
    key: Tensor

    @classmethod
    def begin(cls, plan: StepPlan, verified: VerifyOutput) -> "ArgmaxAudit | None":
        """If an audit is due, start to copy one armed row, before a drafter can overwrite it."""
        turn, steps_since = divmod(plan.step, STEPS_PER_AUDIT)
        if steps_since:
            return None
        entries = plan.entries
        if not len(armed := (entries.armed & entries.samples).nonzero()[0]):
            return None
        index = int(armed[turn % len(armed)])
        row = plan.first_logits.item(index)
        tensors = verified.local_logits[row], verified.local_keys[row]
        return cls(index, *(each.to("cpu", non_blocking=True, copy=True) for each in tensors))

    def faults(self, first_id: int) -> dict[int, Fault]:
        """Return what it found, by entry. The device must have finished the step."""
        logits = self.local_logits
        agrees = first_id + logits.argmax() == key_tokens(self.key)
        return {} if agrees or not logits.isfinite().all() else {self.entry: Fault.LOGITS}
