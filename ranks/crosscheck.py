"""The verdict exchange. Rank 0's broadcast and the gathering of outcomes are one collective:
every rank sees every claim, and so reaches the same outcome without a second round."""

from collections import Counter

import msgspec
import structlog

from collectives.group import Group
from collectives.order import CollectiveError, OrderError
from ranks.verdict import Claim, Fault, Report, dissenters, failure
from scheduler.plan import Entry, Outcome, StepPlan

log = structlog.get_logger()

STRIKES = 5


class CrossCheck:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._decoder = msgspec.msgpack.Decoder(Report)
        self._strikes: Counter[int] = Counter()

    def exchange(
        self, plan: StepPlan, digest: bytes, mine: list[Claim], drafts: list[list[int]]
    ) -> list[Outcome]:
        own = Report(digest, mine)
        encoded = msgspec.msgpack.encode(own)
        messages = self._group.exchange(encoded)
        reports = [
            own if message == encoded else self._decoder.decode(message) for message in messages
        ]
        if any(report.digest != own.digest for report in reports):
            self._explain_order(plan.step)
        unanimous = all(report is own for report in reports)
        outcomes = []
        for index, entry in enumerate(plan.entries):
            if unanimous and mine[index].fault is Fault.NONE:
                outcomes.append(_agreed(entry, mine[index], drafts[index]))
            else:
                claims = [report.claims[index] for report in reports]
                outcomes.append(self._settle(plan.step, entry, claims, drafts[index]))
        return outcomes

    def request_finished(self) -> None:
        self._strikes.clear()

    def raise_for_strikes(self) -> None:
        for rank, strikes in self._strikes.items():
            if strikes >= STRIKES:
                raise CollectiveError(f"rank {rank} disagreed on {strikes} requests in a row")

    def _settle(self, step: int, entry: Entry, claims: list[Claim], drafts: list[int]) -> Outcome:
        dissent = dissenters(claims)
        for rank in dissent:
            log.error(
                "verdict mismatch",
                request=entry.request,
                dissenting_rank=rank,
                rank0=_described(claims[0]),
                dissenter=_described(claims[rank]),
            )
        if dissent:
            self._strikes = Counter({rank: self._strikes[rank] + 1 for rank in dissent})
        if failed := failure(step, claims, dissent):
            log.error("sequence failed", request=entry.request, code=failed.code.value)
            return Outcome(failure=failed)
        if faulty := [rank for rank, claim in enumerate(claims) if claim.fault is Fault.DRAFT]:
            log.warning("draft dropped", request=entry.request, failed_on=faulty)
            drafts = []
        return _agreed(entry, claims[0], drafts)

    def _explain_order(self, step: int) -> None:
        """All ranks have seen the digests differ, so all come to this one extra collective."""
        mine = msgspec.msgpack.encode([str(tag) for tag in self._group.trace[:-1]])
        traces = [[*msgspec.msgpack.decode(m), "nothing more"] for m in self._group.exchange(mine)]
        for rank, trace in enumerate(traces):
            for expected, found in zip(traces[0], trace, strict=False):
                if expected != found:
                    raise OrderError(f"rank 0 ran {expected} where rank {rank} ran {found}")
        raise OrderError(f"the ranks ran different collectives in step {step}")


def _agreed(entry: Entry, claim: Claim, drafts: list[int]) -> Outcome:
    if not entry.scored:
        return Outcome()
    return Outcome([*entry.drafts[: claim.verdict.accepted], claim.verdict.next_token], drafts)


def _described(claim: Claim) -> dict[str, object]:
    extra = {"fault": claim.fault.name.lower()} if claim.fault else {}
    return msgspec.structs.asdict(claim.verdict) | {"fingerprint": claim.fingerprint} | extra
