"""The step. Every rank runs this same code, and the plan alone decides which collectives run."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
import structlog
import torch
from torch import Tensor

from collectives.group import Group
from collectives.order import Phase
from model.batch import Batch
from model.decoder import Decoder
from ranks.claims import Ledger, pack_results, read_claims
from ranks.crosscheck import CrossCheck
from ranks.drills import Drills
from ranks.sampling import picks_for
from ranks.staging import stage
from scheduler.plan import Outcome, StepPlan
from scheduler.request import Sampling

log = structlog.get_logger()


class Verified(NamedTuple):
    hidden: Tensor
    prints: Tensor  # Each row's fingerprint.
    scores: Tensor  # This rank's share of the scored rows' logits.
    picks: Tensor


class Executor:
    def __init__(self, group: Group, decoder: Decoder, block_size: int, drills: Drills) -> None:
        self.group = group
        self.decoder = decoder
        self.cross_check = CrossCheck(group)
        self.sampling_of: Callable[[str], Sampling] | None = None  # Set on rank 0 only.
        self._ops = decoder.stack.ops
        self._block_size = block_size
        self._drills = drills
        self._ledger = Ledger()
        self._plans = msgspec.msgpack.Decoder(StepPlan)
        self._next_step = 0

    @torch.inference_mode()
    def step(self, plan: StepPlan | None) -> tuple[StepPlan, list[Outcome]]:
        """Rank 0 brings the plan. All ranks leave with it, and with the same verdicts."""
        self.group.begin(self._next_step)
        plan = self._announce(plan)
        if not plan.entries:
            return plan, []
        batch = stage(plan, self._block_size, self._ops.device)

        self.group.enter(Phase.VERIFY)
        self._drills.disturb_state(plan)
        verified = self.verify(batch)
        self._pick_on_host(plan, verified)
        self._drills.disturb_picks(plan, verified.picks)

        self.group.enter(Phase.PROPOSE)
        results = self.propose(batch, verified)

        self.group.enter(Phase.VERDICT)
        claims, drafts = read_claims(plan, batch, results, self._ledger)
        outcomes = self.cross_check.exchange(plan, claims, drafts)

        log.debug("step", collectives=self.group.trace, verdicts=[c.verdict for c in claims])
        return plan, outcomes

    def verify(self, batch: Batch) -> Verified:
        stream, hidden = self.decoder(batch.rows)
        prints = self._ops.fingerprint(stream)
        if not len(batch.scored):
            return Verified(hidden, prints, stream[:0], batch.scored.new_zeros(1))
        scores = self.decoder.head(hidden.index_select(0, batch.scored))
        return Verified(hidden, prints, scores, self.decoder.head.argmax(scores))

    def propose(self, batch: Batch, verified: Verified) -> Tensor:
        """Take this rank's own verdicts and draft from them, without a read to the host."""
        verdicts = self._ops.judge(verified.picks, batch)
        drafter = self.decoder.drafter
        drafts = drafter(verified.hidden, batch, verdicts) if drafter else []
        return pack_results(verified.prints, verified.picks, verdicts, drafts)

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
        index = torch.tensor(places, device=self._ops.device)
        logits = self.decoder.head.logits(verified.scores.index_select(0, index))
        picks: list[int] = []
        if self.sampling_of:
            rows = logits.cpu().numpy()
            for entry in unarmed:
                mine = rows[len(picks) : len(picks) + entry.scored]
                picks += picks_for(entry, mine, self.sampling_of(entry.request))
        picks = msgspec.msgpack.decode(self.group.broadcast(msgspec.msgpack.encode(picks)))
        verified.picks[index] = verified.picks.new_tensor(picks)
