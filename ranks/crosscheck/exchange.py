"""The cross-check at the end of each step.

One collective both publishes rank 0's verdicts and gathers a summary of everyone's. Every rank sees
all of them, and so all ranks know together whether they must send each other their whole results.
"""

import logging
from collections.abc import Callable

import msgspec
import numpy as np
import structlog

from lockstep.collectives.group import Group
from lockstep.collectives.order import OrderError
from lockstep.ranks.crosscheck.agreement import Summary, all_is_well, summarize
from lockstep.ranks.crosscheck.blame import blame
from lockstep.ranks.crosscheck.results import RankReport, ResultLayout
from lockstep.ranks.crosscheck.strikes import Strikes
from lockstep.ranks.crosscheck.sums import add_sum_faults
from lockstep.ranks.crosscheck.verdict import Fault, RankResults, RankVerdict, host_faults
from lockstep.ranks.runner.slot_table import Rows
from lockstep.ranks.tracing.flight_recorder import FlightRecorder
from lockstep.scheduler.request import ErrorCode, Failure
from lockstep.scheduler.step_plan import INVALID, StepResults, where

log = structlog.get_logger()


class CrossCheck:
    def __init__(
        self, group: Group, recorder: FlightRecorder, on_mismatch: Callable[[int], None]
    ) -> None:
        """`on_mismatch` is given the step."""
        self.strikes = Strikes()
        self._group = group
        self._recorder = recorder
        self._on_mismatch = on_mismatch
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode_summary = msgspec.msgpack.Decoder(Summary).decode
        self._log_steps = log.is_enabled_for(logging.DEBUG)

    def exchange(
        self,
        rows: Rows,
        layout: ResultLayout,
        values: np.ndarray,
        faults: dict[int, Fault],
        sent_words: int | None,
    ) -> StepResults:
        """Compare this rank's own verdicts with every other rank's, and return the outcome.

        `values` are the device's results, and `faults` those found so far, by entry.
        """
        group, results = self._group, layout.results(values)
        faults = faults | host_faults(rows, results, layout.token_checks(values))
        mine = RankResults(values.data.cast("B"), faults, sent_words, group=group.own_group)
        self._recorder.results(rows, layout.shape, message := self._encode(mine))
        summary = summarize(layout, values, results, group, bool(faults))
        everyone = list(map(self._decode_summary, group.all_gather_bytes(self._encode(summary))))
        if self._log_steps:
            report = RankReport(layout, mine)
            verdicts = [report.verdict(index).verdict for index in range(rows.plan.num_entries)]
            log.debug("step", collectives=group.trace, verdicts=verdicts)
        if any(theirs.collectives != summary.collectives for theirs in everyone):
            self._raise_order_error(rows.plan.step)
        if not all_is_well(everyone, group.attention_groups):
            decode = msgspec.msgpack.Decoder(RankResults).decode
            reports = [RankReport(layout, decode(each)) for each in group.all_gather_bytes(message)]
            self._compare_by_sequence(rows, layout, reports, results)
        return results

    def _compare_by_sequence(
        self, rows: Rows, layout: ResultLayout, reports: list[RankReport], results: StepResults
    ) -> None:
        """Note the failures in `results`, and drop any drafts that the ranks differ on."""
        step = rows.plan.step
        add_sum_faults(reports, rows.plan.num_entries)
        self._recorder.results(rows, layout.shape, self._encode(reports[self._group.rank].results))
        for index in where(~rows.has_failed):
            name, verdicts = rows.request_ids[index], [each.verdict(index) for each in reports]
            faulty = [rank for rank, each in enumerate(verdicts) if each.fault is Fault.DRAFT]
            if failure := self._compare(step, name, verdicts):
                if not rows.plan.may_have_overflowed(failure):
                    log.error("sequence failed", request=name, code=failure.code.value)
                results.failures[index] = failure
            elif faulty or len({report.drafts(index) for report in reports}) > 1:
                log.warning("draft dropped", request=name, failed_on=faulty)
                results.drafts[index] = INVALID
        blamed = {
            rank
            for failure in results.failures.values()
            if failure.code is ErrorCode.VERDICT_MISMATCH
            for rank in failure.faulty_ranks or (None,)
        }
        if blamed:
            self.strikes.add(step, blamed)
            self._on_mismatch(step)

    def _compare(self, step: int, request_id: str, verdicts: list[RankVerdict]) -> Failure | None:
        """Decide from all ranks' verdicts whether one sequence fails."""
        faults = [theirs.fault for theirs in verdicts]
        if found := blame(dict(enumerate(verdicts))):
            log.error(
                "verdict mismatch",
                request=request_id,
                blame=str(found),
                faulty_ranks=list(found.ranks),
                part=found.part.value,
                layer=found.layer,
                mine=_log_fields(verdicts[self._group.rank]),
            )
            message = (
                f"{found}. None of the tokens of step {step} was sent, and the request can be "
                "retried."
            )
            return Failure(ErrorCode.VERDICT_MISMATCH, message, found.ranks, found.part.value)
        if Fault.NOT_FINITE in faults:
            message = f"The model computed NaN or infinity in step {step}."
            return Failure(ErrorCode.NOT_FINITE, message)
        if Fault.COMMIT in faults:
            message = f"Rank {faults.index(Fault.COMMIT)} could not commit step {step}."
            return Failure(ErrorCode.COMMIT_FAILED, message)
        return None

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
    if theirs.group:
        fields["group_fingerprint"] = theirs.group.fingerprint
    return fields | {"fault": theirs.fault.name.lower()} if theirs.fault else fields
