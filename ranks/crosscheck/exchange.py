"""The cross-check at the end of each step.

One collective both publishes rank 0's verdicts and gathers everyone else's. Every rank sees all of
them, and so all ranks reach the same result without a second round.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec
import structlog
from torch import Tensor

from lockstep.collectives.group import Group
from lockstep.collectives.order import OrderError
from lockstep.ranks.crosscheck.agreement import all_is_well
from lockstep.ranks.crosscheck.blame import blame
from lockstep.ranks.crosscheck.results import RankReport, ResultLayout
from lockstep.ranks.crosscheck.slot_tracker import SlotTracker
from lockstep.ranks.crosscheck.strikes import Strikes
from lockstep.ranks.crosscheck.sums import MODULUS, add_sum_faults
from lockstep.ranks.crosscheck.verdict import Fault, RankResults, RankVerdict
from lockstep.ranks.tracing.flight_recorder import FlightRecorder
from lockstep.scheduler.request import ErrorCode, Failure
from lockstep.scheduler.step_plan import ScheduledSequence, SequenceResult

log = structlog.get_logger()


class CrossCheck:
    def __init__(self, group: Group, recorder: FlightRecorder) -> None:
        self.on_mismatch: Callable[[int], None] = lambda step: None
        self.strikes = Strikes()
        self._group = group
        self._recorder = recorder
        self.slots = SlotTracker()
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(RankResults)
        self._log_steps = log.is_enabled_for(logging.DEBUG)
        self._sent_words: int | None = None

    @contextmanager
    def counting_sent_words(self) -> Iterator[None]:
        """Note what the transport sends in the forward pass. A drafter's sums are not checked."""
        before = self._group.sent_words or 0
        yield
        after = self._group.sent_words
        self._sent_words = None if after is None else (after - before) % MODULUS

    def exchange(
        self, layout: ResultLayout, digest: bytes, output: Tensor, host_faults: dict[int, Fault]
    ) -> list[SequenceResult]:
        """Commit this rank's own verdicts, and compare them with every other rank's.

        `digest` stands for the collectives that this rank has run, `output` is what
        `ModelRunner.propose` returned, and `host_faults` are those found so far, by entry.
        """
        values = output.numpy()
        results, faults = self.slots.commit(layout, values)
        faults, group = host_faults | faults, self._group.own_group
        mine = RankResults(digest, values.data.cast("B"), faults, self._sent_words, group=group)
        message = self._encoder.encode(mine)
        self._recorder.results(layout.shape, message)
        everyone = list(map(self._decoder.decode, self._group.all_gather_bytes(message)))
        if self._log_steps:
            report = RankReport(layout, mine)
            verdicts = [report.verdict(index).verdict for index in range(len(results))]
            log.debug("step", collectives=self._group.trace, verdicts=verdicts)
        if any(theirs.digest != digest for theirs in everyone):
            self._raise_order_error(layout.plan.step)
        if all_is_well(layout, everyone, self._group.attention_groups):
            return results
        return self._compare_by_sequence(layout, everyone, results)

    def _compare_by_sequence(
        self, layout: ResultLayout, everyone: list[RankResults], mine: list[SequenceResult]
    ) -> list[SequenceResult]:
        plan, reports = layout.plan, [RankReport(layout, theirs) for theirs in everyone]
        add_sum_faults(reports, len(plan.entries))
        self._recorder.results(
            layout.shape, self._encoder.encode(reports[self._group.rank].results)
        )
        results = [
            self._compare(plan.step, entry, [each.verdict(index) for each in reports], mine[index])
            for index, entry in enumerate(plan.entries)
        ]
        blamed = {
            rank
            for result in results
            if result.failure and result.failure.code is ErrorCode.VERDICT_MISMATCH
            for rank in result.failure.faulty_ranks or (None,)
        }
        if blamed:
            self.strikes.add(plan.step, blamed)
            self.on_mismatch(plan.step)
        return results

    def _compare(
        self, step: int, entry: ScheduledSequence, verdicts: list[RankVerdict], mine: SequenceResult
    ) -> SequenceResult:
        """Decide one sequence's result from all ranks' verdicts, and log what went wrong."""
        faults = [theirs.fault for theirs in verdicts]
        if found := blame(dict(enumerate(verdicts))):
            log.error(
                "verdict mismatch",
                request=entry.request_id,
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
            failure = Failure(ErrorCode.VERDICT_MISMATCH, message, found.ranks, found.part.value)
        elif Fault.NOT_FINITE in faults:
            message = f"The model computed NaN or infinity in step {step}."
            failure = Failure(ErrorCode.NOT_FINITE, message)
        elif Fault.COMMIT in faults:
            message = f"Rank {faults.index(Fault.COMMIT)} could not commit step {step}."
            failure = Failure(ErrorCode.COMMIT_FAILED, message)
        elif Fault.DRAFT in faults:
            faulty = [rank for rank, fault in enumerate(faults) if fault is Fault.DRAFT]
            log.warning("draft dropped", request=entry.request_id, failed_on=faulty)
            return SequenceResult(mine.tokens)
        else:
            return mine
        log.error("sequence failed", request=entry.request_id, code=failure.code.value)
        return SequenceResult(failure=failure)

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
