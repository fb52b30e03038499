"""The cross-check at the end of each step.

One collective both publishes rank 0's verdicts and gathers everyone else's. Every rank sees all of
them, and so all ranks reach the same result without a second round.
"""

from array import array
from collections import Counter
from collections.abc import Callable

import msgspec
import structlog
from torch import Tensor

from collectives.group import Group
from collectives.order import Disagreement, OrderError
from ranks.crosscheck.results import INVALID, ResultLayout, SlotTracker
from ranks.crosscheck.verdict import (
    Fault,
    RankResults,
    RankVerdict,
    mismatched_ranks,
    sequence_failure,
)
from ranks.tracing.flight_recorder import FlightRecorder
from scheduler.request import ErrorCode
from scheduler.step_plan import ScheduledSequence, SequenceResult

log = structlog.get_logger()

# The server stops when one rank has disagreed on this many requests in a row.
MAX_STRIKES = 5


class CrossCheck:
    def __init__(self, group: Group, recorder: FlightRecorder) -> None:
        self.on_mismatch: Callable[[int], None] = lambda step: None
        self._group = group
        self._recorder = recorder
        self._slots = SlotTracker()
        self._encoder = msgspec.msgpack.Encoder()
        self._strikes: Counter[int] = Counter()  # By rank.

    def exchange(self, layout: ResultLayout, digest: bytes, output: Tensor) -> list[SequenceResult]:
        """Commit this rank's own verdicts, and compare them with every other rank's.

        `digest` stands for the collectives that this rank has run, and `output` is what
        `ModelRunner.propose` returned.
        """
        raw = output.numpy().tobytes()
        values = array("q", raw).tolist()
        results, faults = self._slots.commit(layout, values)
        mine = self._encoder.encode(RankResults(digest, raw, faults))
        self._recorder.results(layout.shape, mine)
        messages = self._group.all_gather_bytes(mine)
        if messages.count(mine) == len(messages) and not faults and INVALID not in values:
            return results

        everyone = [msgspec.msgpack.decode(message, type=RankResults) for message in messages]
        if any(theirs.digest != digest for theirs in everyone):
            self._raise_order_error(layout.plan.step)
        return self._compare_by_sequence(layout, everyone, results)

    def clear_strikes(self) -> None:
        """Note that a request has ended well."""
        self._strikes.clear()

    def raise_for_strikes(self) -> None:
        for rank, strikes in self._strikes.items():
            if strikes >= MAX_STRIKES:
                raise Disagreement(f"rank {rank} disagreed on {strikes} requests in a row")

    def _compare_by_sequence(
        self, layout: ResultLayout, everyone: list[RankResults], mine: list[SequenceResult]
    ) -> list[SequenceResult]:
        plan, results = layout.plan, []
        by_rank = [(array("q", theirs.results), theirs.faults) for theirs in everyone]
        for index, entry in enumerate(plan.entries):
            verdicts = [
                layout.rank_verdict(index, values, faults.get(index, Fault.NONE))
                for values, faults in by_rank
            ]
            results.append(self._compare(plan.step, entry, verdicts, mine[index]))
        codes = {result.failure.code for result in results if result.failure}
        if ErrorCode.VERDICT_MISMATCH in codes:
            self.on_mismatch(plan.step)
        return results

    def _compare(
        self, step: int, entry: ScheduledSequence, verdicts: list[RankVerdict], mine: SequenceResult
    ) -> SequenceResult:
        """Decide one sequence's result from all ranks' verdicts, and log what went wrong."""
        mismatched = mismatched_ranks(verdicts)
        for rank in mismatched:
            log.error(
                "verdict mismatch",
                request=entry.request_id,
                dissenting_rank=rank,
                rank0=_log_fields(verdicts[0]),
                dissenter=_log_fields(verdicts[rank]),
            )
        if mismatched:  # A rank that agreed this time loses its strikes.
            self._strikes = Counter({rank: self._strikes[rank] + 1 for rank in mismatched})
        if failure := sequence_failure(step, verdicts, mismatched):
            log.error("sequence failed", request=entry.request_id, code=failure.code.value)
            return SequenceResult(failure=failure)
        if faulty := [rank for rank, each in enumerate(verdicts) if each.fault is Fault.DRAFT]:
            log.warning("draft dropped", request=entry.request_id, failed_on=faulty)
            return SequenceResult(mine.tokens)
        return mine

    def _raise_order_error(self, step: int) -> None:
        """Find the first collective in which the ranks differed.

        That takes one more collective. It is safe, since every rank has seen the digests differ.
        """
        mine = msgspec.msgpack.encode([str(tag) for tag in self._group.trace[:-1]])
        messages = self._group.all_gather_bytes(mine)
        traces = [[*msgspec.msgpack.decode(message), "nothing more"] for message in messages]
        for rank, trace in enumerate(traces):
            for expected, found in zip(traces[0], trace, strict=False):
                if expected != found:
                    raise OrderError(f"rank 0 ran {expected} where rank {rank} ran {found}")
        raise OrderError(f"the ranks ran different collectives in step {step}")


def _log_fields(theirs: RankVerdict) -> dict[str, object]:
    fields = msgspec.structs.asdict(theirs.verdict) | {"fingerprint": theirs.fingerprint}
    return fields | {"fault": theirs.fault.name.lower()} if theirs.fault else fields
