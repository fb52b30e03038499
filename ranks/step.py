"""The step. Every rank runs this same code, and the plan alone decides which collectives run."""

import logging
from collections.abc import Callable

import msgspec
import structlog
import torch

from collectives.order import Phase
from ranks.crosscheck import CrossCheck
from ranks.device import DeviceStep, Verified
from ranks.drills import Drills
from ranks.results import Layout
from ranks.sampling import picks_for
from scheduler.plan import Outcome, StepPlan
from scheduler.request import Sampling

log = structlog.get_logger()


class Executor:
    def __init__(self, device: DeviceStep, drills: Drills) -> None:
        self.device = device
        self.group = device.group
        self.cross_check = CrossCheck(self.group)
        # Only rank 0 sets these two.
        self.sampling_of: Callable[[str], Sampling] | None = None
        self.while_device_works: Callable[[], None] = lambda: None
        self._drills = drills
        self._tracing = log.is_enabled_for(logging.DEBUG)
        self._plans = msgspec.msgpack.Decoder(StepPlan)
        self._next_step = 0

    @torch.inference_mode()
    def step(self, plan: StepPlan | None) -> tuple[StepPlan, list[Outcome]]:
        """Rank 0 brings the plan. All ranks leave with it, and with the same verdicts."""
        self.group.begin(self._next_step)
        plan = self._announce(plan)
        if not plan.entries:
            return plan, []
        batch = self.device.stage(plan)

        self.group.enter(Phase.VERIFY)
        self._drills.disturb_state(plan)
        verified = self.device.verify(batch)
        self._pick_on_host(plan, verified)
        self._drills.disturb_picks(plan, verified.picks)

        self.group.enter(Phase.PROPOSE)
        results = self.device.propose(batch, verified)

        self.group.enter(Phase.VERDICT)
        layout, digest = Layout(plan, batch), self.group.digest()
        self.while_device_works()
        results = self.device.read(results)
        outcomes = self.cross_check.exchange(layout, digest, results)

        if self._tracing:
            verdicts = [layout.claim(i, results.tolist()).verdict for i in range(len(outcomes))]
            log.debug("step", collectives=self.group.trace, verdicts=verdicts)
        return plan, outcomes

    def _announce(self, plan: StepPlan | None) -> StepPlan:
        message = self.group.broadcast(msgspec.msgpack.encode(plan) if plan else b"")
        plan = plan or self._plans.decode(message)
        if plan.entries:
            self._next_step = plan.step + 1
            structlog.contextvars.bind_contextvars(step=plan.step)
        return plan

    def _pick_on_host(self, plan: StepPlan, verified: Verified) -> None:
        """Replace the argmaxes of unarmed rows by rank 0's picks."""
        places: list[int] = []
        unarmed, first = [], 0
        for entry in plan.entries:
            if entry.scored and not entry.armed:
                unarmed.append(entry)
                places += range(first, first + entry.scored)
            first += entry.scored
        if not unarmed:
            return
        index = torch.tensor(places).to(verified.picks.device, non_blocking=True)
        logits = self.device.decoder.head.logits(verified.scores.index_select(0, index))
        picks: list[int] = []
        if self.sampling_of:
            rows = self.device.read(logits).numpy()
            for entry in unarmed:
                mine = rows[len(picks) : len(picks) + entry.scored]
                picks += picks_for(entry, mine, self.sampling_of(entry.request))
        picks = msgspec.msgpack.decode(self.group.broadcast(msgspec.msgpack.encode(picks)))
        on_host = torch.tensor(picks, dtype=torch.int32)
        verified.picks.index_copy_(0, index, on_host.to(index.device, non_blocking=True))
