"""Flight records: the JSON files that hold a rank's last steps after a mismatch or a fault.

The structs here are the file format, so renaming or reordering a field changes that format. A
field may be added if it has a default, so that older files still open.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import msgspec
import structlog
from msgspec import UNSET, UnsetType

from lockstep.config import MonitorConfig
from lockstep.ranks.crosscheck.results import RankReport, ResultLayout
from lockstep.ranks.crosscheck.verdict import (
    Fault,
    GroupEvidence,
    K2Verdict,
    LayerHashes,
    RankVerdict,
)
from lockstep.ranks.tracing.flight_recorder import RecordedStep
from lockstep.scheduler.step_plan import StepPlan

log = structlog.get_logger()

FORMAT = 1
MAX_STEPS = 32
# Only each rank's newest files are kept, so that a crash loop cannot fill the disk.
MAX_FILES_PER_RANK = 20
FILE_PATTERN = "flight-*-rank{}.json"


class SequenceRecord(msgspec.Struct, omit_defaults=True):
    """One sequence in a step's plan."""

    request: str
    slot: int
    start: int
    rows: int
    drafts: int  # How many drafts the step verifies.
    armed: bool
    propose: int  # How many drafts it proposes for the next step.
    token_ids: list[int] | None = None  # Only with --flight-tokens.
    group: int = 0  # Its attention group.


class VerdictRecord(msgspec.Struct):
    """This rank's verdict on one sequence, with its fingerprint and any fault that it found."""

    accepted: int
    next_token: int | str  # A keyed hash of the id, or with --flight-tokens the id itself.
    num_drafts: int
    position: int
    fingerprint: str
    fault: str
    layer: int | None = None  # Where the fault is, if that is known.
    not_finite: int = 0  # Greater on the rank that computed NaN or infinity sooner.
    # With several attention groups, a rank of the sequence's own has these too.
    group_fingerprint: str | UnsetType = UNSET
    group_not_finite: int | UnsetType = UNSET

    def for_blame(self, step: "StepRecord") -> RankVerdict:
        """Return the verdict as the step had it, but with hashes for its token and its evidence."""
        token = self.next_token if isinstance(self.next_token, int) else hash(self.next_token)
        verdict = K2Verdict(self.accepted, token, self.num_drafts, self.position)
        fault = Fault.__members__.get(self.fault.upper(), Fault.NONE)
        group = None
        if self.group_fingerprint:
            layers = step.group_layers or ()
            group = GroupEvidence(self.group_fingerprint, self.group_not_finite or 0, layers)
        evidence = self.fingerprint, fault, self.layer, self.not_finite, step.layers, group
        return RankVerdict(verdict, *evidence)


class StepRecord(msgspec.Struct):
    """As much of one step as the rank got through."""

    step: int
    plan: list[SequenceRecord]
    plan_digest: str
    collectives: list[str]
    verdicts: list[VerdictRecord] | None  # None if the rank did not get that far.
    layers: list[LayerHashes] = []
    group_layers: list[LayerHashes] | UnsetType = UNSET


class FlightRecord(msgspec.Struct):
    """The contents of one file."""

    format: int
    run: str
    rank: int
    ranks: int
    cause: str
    mismatch: int | None  # The step in which the ranks disagreed, or None if the server stopped.
    position: str  # The rank's `Progress`, in words.
    steps: list[StepRecord] = []


def default_folder() -> Path:
    """Return the folder for flight records when --flight-dir is not given."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "lockstep", "flights")


def write(
    header: FlightRecord, recorded: list[RecordedStep], secret: str, config: MonitorConfig
) -> None:
    """Write a flight record from `header` and the last recorded steps. A failure is only logged."""

    def keyed_hash(value: object) -> str:
        # The ranks share the key, so their hashes can be compared. The key is never saved, so
        # nobody can recover a token from its hash by trying all ids.
        data = msgspec.msgpack.encode(value)
        return hashlib.blake2b(data, digest_size=6, key=secret.encode()).hexdigest()

    if header.mismatch is not None:
        recorded = [step for step in recorded if step.plan.step <= header.mismatch]
    steps = [_step_record(step, keyed_hash, config.flight_tokens) for step in recorded[-MAX_STEPS:]]
    data = msgspec.json.format(msgspec.json.encode(msgspec.structs.replace(header, steps=steps)))
    folder = Path(config.flight_dir).expanduser() if config.flight_dir else default_folder()
    event = "stop" if header.mismatch is None else f"step{header.mismatch:09}"
    path = folder / f"flight-{header.run}-{event}-rank{header.rank}.json"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        partial = path.with_suffix(".part")
        partial.touch(0o600)
        partial.write_bytes(data)
        partial.replace(path)
        for old in sorted(folder.glob(FILE_PATTERN.format(header.rank)))[:-MAX_FILES_PER_RANK]:
            old.unlink(missing_ok=True)
    except OSError as error:
        log.error(f"cannot write a flight record: {error}")
    else:
        log.warning("flight record written", path=str(path))


def _step_record(
    recorded: RecordedStep, keyed_hash: Callable[[object], str], with_tokens: bool
) -> StepRecord:
    plan = recorded.plan
    firsts, sequences = plan.first_rows.tolist(), []
    for index, name in enumerate(recorded.request_ids):
        entry, tokens = plan.entry(index), recorded.tokens[firsts[index] : firsts[index + 1]]
        group, slot = divmod(entry.slot, plan.slots_per_group)
        sequences.append(
            SequenceRecord(
                request=name,
                slot=slot,
                start=recorded.start.item(index),
                rows=entry.num_rows,
                drafts=entry.num_drafts,
                armed=entry.armed,
                propose=entry.num_to_propose,
                token_ids=tokens.tolist() if with_tokens else None,
                group=group,
            )
        )
    collectives = [str(tag) for tag in recorded.collectives]
    record = StepRecord(plan.step, sequences, keyed_hash(plan), collectives, verdicts=None)
    if recorded.results:
        shape, results = recorded.results
        report = RankReport(ResultLayout(plan, shape), results)
        record.verdicts = _verdict_records(plan, report, keyed_hash, with_tokens)

        def hashed(layers: list[LayerHashes]) -> list[LayerHashes]:
            values = map(msgspec.structs.astuple, layers)
            return [LayerHashes(*(keyed_hash((plan.step, x)) for x in each)) for each in values]

        record.layers = hashed(report.layer_hashes)
        record.group_layers = hashed(report.group_layer_hashes) or UNSET
    return record


def _verdict_records(
    plan: StepPlan, report: RankReport, keyed_hash: Callable[[object], str], with_tokens: bool
) -> list[VerdictRecord]:
    records = []
    for index in range(plan.num_entries):
        rank_verdict = report.verdict(index)
        verdict = rank_verdict.verdict
        # The hashes include the step and the index, so that a record does not reveal where the
        # same token occurs twice.
        token_hash = keyed_hash((plan.step, index, verdict.next_token))
        records.append(
            VerdictRecord(
                accepted=verdict.accepted,
                next_token=verdict.next_token if with_tokens else token_hash,
                num_drafts=verdict.num_drafts,
                position=verdict.position,
                fingerprint=keyed_hash((plan.step, index, rank_verdict.fingerprint)),
                fault=rank_verdict.fault.name.lower(),
                layer=rank_verdict.layer,
                not_finite=rank_verdict.not_finite,
            )
        )
        if group := rank_verdict.group:
            records[-1].group_fingerprint = keyed_hash((plan.step, index, group.fingerprint))
            records[-1].group_not_finite = group.not_finite
    return records
