"""Flight records: the files in which a rank's last steps are kept after a fault."""

import hashlib
import os
from array import array
from collections.abc import Callable
from pathlib import Path

import msgspec
import structlog

from lockstep.config import Oversight
from ranks.crosscheck.results import ResultLayout
from ranks.crosscheck.verdict import Fault
from ranks.tracing.flight_recorder import RecordedStep

log = structlog.get_logger()

FORMAT = 1
STEPS = 32
KEPT_FILES = 20  # For each rank, so that a crash loop fills no disk.
PATTERN = "flight-*-rank{}.json"


class Planned(msgspec.Struct, omit_defaults=True):
    request: str
    slot: int
    start: int
    rows: int
    drafts: int
    armed: bool
    propose: int
    token_ids: list[int] | None = None


class Verdict(msgspec.Struct):
    accepted: int
    next_token: int | str  # A keyed hash, unless token ids were asked for.
    num_drafts: int
    position: int
    fingerprint: str
    fault: str


class Step(msgspec.Struct):
    step: int
    plan: list[Planned]
    plan_digest: str
    collectives: list[str]
    verdicts: list[Verdict] | None  # None if the rank did not get that far.


class Flight(msgspec.Struct):
    format: int
    run: str
    rank: int
    ranks: int
    cause: str
    mismatch: int | None  # The step; None if the server stopped.
    position: str
    steps: list[Step] = []


def usual_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "lockstep", "flights")


def write(head: Flight, recorded: list[RecordedStep], secret: str, oversight: Oversight) -> None:
    def keyed(value: object) -> str:
        """Equal on all ranks. Without the key, which is not kept, no guess can be tried on it."""
        data = msgspec.msgpack.encode(value)
        return hashlib.blake2b(data, digest_size=6, key=secret.encode()).hexdigest()

    wanted = [each for each in recorded if head.mismatch is None or each.plan.step <= head.mismatch]
    steps = [_step(each, keyed, oversight.flight_tokens) for each in wanted[-STEPS:]]
    data = msgspec.json.format(msgspec.json.encode(msgspec.structs.replace(head, steps=steps)))
    folder = Path(oversight.flight_dir).expanduser() if oversight.flight_dir else usual_folder()
    event = "stop" if head.mismatch is None else f"step{head.mismatch:09}"
    path = folder / f"flight-{head.run}-{event}-rank{head.rank}.json"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        partial = path.with_suffix(".part")
        partial.touch(0o600)
        partial.write_bytes(data)
        partial.replace(path)
        for old in sorted(folder.glob(PATTERN.format(head.rank)))[:-KEPT_FILES]:
            old.unlink(missing_ok=True)
    except OSError as error:
        log.error(f"cannot write a flight record: {error}")
    else:
        log.warning("flight record written", path=str(path))


def _step(recorded: RecordedStep, keyed: Callable[[object], str], tokens: bool) -> Step:
    plan, verdicts = recorded.plan, None
    planned = [
        Planned(
            e.request_id, e.slot, e.start, e.num_rows, len(e.drafts), e.armed, e.num_to_propose,
            e.tokens + e.drafts if tokens else None,
        )
        for e in plan.entries
    ]  # fmt: skip
    if recorded.results:
        extent, report = recorded.results
        layout, values, verdicts = ResultLayout(plan, extent), array("q", report.results), []
        for index in range(len(planned)):
            claim = layout.rank_verdict(index, values, report.faults.get(index, Fault.NONE))
            accepted, token, drafts, position = msgspec.structs.astuple(claim.verdict)
            # With its place, so that equal tokens elsewhere do not show as equal.
            token = token if tokens else keyed((plan.step, index, token))
            fingerprint, fault = keyed((plan.step, index, claim.fingerprint)), claim.fault.name
            verdicts.append(Verdict(accepted, token, drafts, position, fingerprint, fault.lower()))
    return Step(plan.step, planned, keyed(plan), list(map(str, recorded.collectives)), verdicts)
