"""The verdict exchange. Rank 0's broadcast and the gathering of outcomes are one collective:
every rank sees every claim, and so reaches the same outcome without a second round."""

from array import array
from collections import Counter
from collections.abc import Callable

import msgspec
import structlog
from torch import Tensor

from collectives.group import Group
from collectives.order import Disagreement, OrderError
from ranks.crosscheck.results import INVALID, ResultLayout, SlotTracker
from ranks.crosscheck.verdict import Fault, RankResults, RankVerdict, failure, mismatched_ranks
from ranks.tracing.flight_recorder import FlightRecorder
from scheduler.request import ErrorCode
from scheduler.step_plan import ScheduledSequence, SequenceResult

log = structlog.get_logger()

STRIKES = 5


class CrossCheck:
    def __init__(self, group: Group, recorder: FlightRecorder) -> None:
        self._group = group
        self._recorder = recorder
        self._ledger = SlotTracker()
        self._encoder = msgspec.msgpack.Encoder()
        self._strikes: Counter[int] = Counter()
        self.on_mismatch: Callable[[int], None] = lambda step: None

    def exchange(
        self, layout: ResultLayout, digest: bytes, results: Tensor
    ) -> list[SequenceResult]:
        """Commit this rank's own verdicts, and compare them with every other rank's."""
        raw = results.numpy().tobytes()
        values = array("q", raw).tolist()
        outcomes, faults = self._ledger.commit(layout, values)
        mine = self._encoder.encode(RankResults(digest, raw, faults))
        self._recorder.results(layout.shape, mine)
        messages = self._group.all_gather_bytes(mine)
        if messages.count(mine) == len(messages) and not faults and INVALID not in values:
            return outcomes

        plan = layout.plan
        reports = [msgspec.msgpack.decode(message, type=RankResults) for message in messages]
        if any(report.digest != digest for report in reports):
            self._explain_order(plan.step)
        everyone = [(array("q", report.results), report.faults) for report in reports]
        for index, entry in enumerate(plan.entries):
            claims = [
                layout.rank_verdict(index, v, found.get(index, Fault.NONE)) for v, found in everyone
            ]
            outcomes[index] = self._settle(plan.step, entry, claims, outcomes[index])
        if any(
            each.failure and each.failure.code is ErrorCode.VERDICT_MISMATCH for each in outcomes
        ):
            self.on_mismatch(plan.step)
        return outcomes

    def request_finished(self) -> None:
        self._strikes.clear()

    def raise_for_strikes(self) -> None:
        for rank, strikes in self._strikes.items():
            if strikes >= STRIKES:
                raise Disagreement(f"rank {rank} disagreed on {strikes} requests in a row")

    def _settle(
        self, step: int, entry: ScheduledSequence, claims: list[RankVerdict], mine: SequenceResult
    ) -> SequenceResult:
        dissent = mismatched_ranks(claims)
        for rank in dissent:
            log.error(
                "verdict mismatch",
                request=entry.request_id,
                dissenting_rank=rank,
                rank0=_described(claims[0]),
                dissenter=_described(claims[rank]),
            )
        if dissent:
            self._strikes = Counter({rank: self._strikes[rank] + 1 for rank in dissent})
        if failed := failure(step, claims, dissent):
            log.error("sequence failed", request=entry.request_id, code=failed.code.value)
            return SequenceResult(failure=failed)
        if faulty := [rank for rank, claim in enumerate(claims) if claim.fault is Fault.DRAFT]:
            log.warning("draft dropped", request=entry.request_id, failed_on=faulty)
            return SequenceResult(mine.tokens)
        return mine

    def _explain_order(self, step: int) -> None:
        """All ranks have seen the digests differ, so all come to this one extra collective."""
        mine = msgspec.msgpack.encode([str(tag) for tag in self._group.trace[:-1]])
        traces = [
            [*msgspec.msgpack.decode(m), "nothing more"] for m in self._group.all_gather_bytes(mine)
        ]
        for rank, trace in enumerate(traces):
            for expected, found in zip(traces[0], trace, strict=False):
                if expected != found:
                    raise OrderError(f"rank 0 ran {expected} where rank {rank} ran {found}")
        raise OrderError(f"the ranks ran different collectives in step {step}")


def _described(claim: RankVerdict) -> dict[str, object]:
    extra = {"fault": claim.fault.name.lower()} if claim.fault else {}
    return msgspec.structs.asdict(claim.verdict) | {"fingerprint": claim.fingerprint} | extra
