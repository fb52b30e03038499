"""`lockstep explain`: compares the ranks' flight records, and says which rank went wrong where."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from lockstep.collectives.rank_info import name_numbers
from lockstep.monitor.flight_records import (
    FILE_PATTERN,
    FORMAT,
    FlightRecord,
    StepRecord,
    VerdictRecord,
    default_folder,
)
from lockstep.ranks.crosscheck.blame import blame

MAX_FILE_BYTES = 256 << 20
# A damaged record may claim any number of ranks.
MAX_RANKS = 4096


class UnreadableRecord(Exception):
    """A file cannot be read as a flight record. The message says why."""


class _FormatOnly(msgspec.Struct):
    """The one field that flight records of every format have."""

    format: int


def explain(paths: list[Path]) -> int:
    """Print an account of each incident in these files and folders, and return the exit status.

    The status is 0 if there was at least one record, and every file could be read.
    """
    paths = paths or [default_folder()]
    # An incident is a run's mismatch in one step, or its stop. It has a record for each rank.
    incidents: dict[tuple[str, float], dict[int, FlightRecord]] = defaultdict(dict)
    errors = []
    for path in paths:
        for file in sorted(path.rglob(FILE_PATTERN.format("*"))) if path.is_dir() else [path]:
            try:
                record = _read_record(file)
            except UnreadableRecord as error:
                errors.append(f"cannot read {file}: {error}")
                continue
            step = float("inf") if record.mismatch is None else record.mismatch
            incidents[record.run, step][record.rank] = record
    if not (incidents or errors):
        errors.append(f"there is no flight record in {', '.join(map(str, paths))}")
    for key in sorted(incidents):
        for line in _describe_incident(dict(sorted(incidents[key].items()))):
            print(line if line.isprintable() else ascii(line))
        print()
    for message in errors:
        print(f"lockstep: {message}", file=sys.stderr)
    return 1 if errors else 0


def _read_record(path: Path) -> FlightRecord:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UnreadableRecord(f"it is over {MAX_FILE_BYTES} bytes")
        data = path.read_bytes()
        if (found := msgspec.json.decode(data, type=_FormatOnly).format) != FORMAT:
            raise UnreadableRecord(f"it has format {found}, and this release reads format {FORMAT}")
        return msgspec.json.decode(data, type=FlightRecord)
    except OSError as error:
        raise UnreadableRecord(error.strerror) from None
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise UnreadableRecord(f"it is not a flight record ({error})") from None


def _describe_incident(records: dict[int, FlightRecord]) -> Iterator[str]:
    """Yield the lines to print for one incident, given its records by rank."""
    first = next(iter(records.values()))
    when = "" if first.mismatch is None else f" in step {first.mismatch}"
    yield f"Run {first.run}: {first.cause}{when}"
    for cause in sorted({record.cause for record in records.values()} - {first.cause}):
        yield f"  Also reported: {cause}"
    if missing := [rank for rank in range(min(first.ranks, MAX_RANKS)) if rank not in records]:
        yield f"  No record from {name_numbers('rank', missing)}. Each host keeps its own."

    by_step: dict[int, dict[int, StepRecord]] = defaultdict(dict)
    for rank, record in records.items():
        for step in record.steps:
            by_step[step.step][rank] = step
    differences = [
        f"step {number}: {difference}"
        for number in sorted(by_step)
        for difference in _compare_step(by_step[number])
    ]
    for index, difference in enumerate(differences):
        yield f"  {'Then in' if index else 'First difference in'} {difference}"
    if not differences:
        yield f"  No difference in the {len(by_step)} recorded steps."
    if first.mismatch is None:
        for rank, record in records.items():
            yield f"  Rank {rank} was {record.position}."


def _compare_step(steps: dict[int, StepRecord]) -> Iterator[str]:
    """Yield how the ranks' records of one step differ: in the plan, collectives or verdicts."""
    if pair := _find_outlier({rank: step.plan_digest for rank, step in steps.items()}):
        outlier, reference = pair
        yield f"rank {outlier} had another plan than rank {reference}."
        return
    if difference := _compare_collectives(steps):
        yield difference
        return
    verdicts = {rank: step.verdicts for rank, step in steps.items() if step.verdicts}
    plan = next(iter(steps.values())).plan
    for sequence, *by_rank in zip(plan if verdicts else (), *verdicts.values(), strict=False):
        records = dict(zip(verdicts, by_rank, strict=True))
        found = blame({rank: each.for_blame(steps[rank]) for rank, each in records.items()})
        if difference := _compare_verdicts(_comparable(records), found.ranks if found else ()):
            yield f"{difference}, for request {sequence.request}." + (f" {found}." if found else "")


def _compare_collectives(steps: dict[int, StepRecord]) -> str | None:
    for index in range(max(len(step.collectives) for step in steps.values())):
        ran = {
            rank: step.collectives[index]
            for rank, step in steps.items()
            if index < len(step.collectives)
        }
        if pair := _find_outlier(ran):
            outlier, reference = pair
            return f"rank {outlier} ran {ran[outlier]} where rank {reference} ran {ran[reference]}."
        if late := [rank for rank in steps if rank not in ran]:
            tag = next(iter(ran.values()))
            return f"{name_numbers('rank', late)} did not reach collective {index + 1}, {tag}."
    return None


def _comparable(verdicts: dict[int, VerdictRecord]) -> dict[int, VerdictRecord]:
    """Return the sequence's own attention group if it disagrees, or else what all ranks know."""
    members = {rank: each for rank, each in verdicts.items() if each.group_fingerprint}
    if len({(each.group_fingerprint, each.group_not_finite) for each in members.values()}) > 1:
        return members
    unset = {"group_fingerprint": msgspec.UNSET, "group_not_finite": msgspec.UNSET}
    return {rank: msgspec.structs.replace(each, **unset) for rank, each in verdicts.items()}


def _compare_verdicts(verdicts: dict[int, VerdictRecord], blamed: tuple[int, ...]) -> str | None:
    values = {rank: msgspec.structs.astuple(verdict) for rank, verdict in verdicts.items()}
    sound = [rank for rank in verdicts if rank not in blamed]
    if pair := (blamed[0], sound[0]) if blamed and sound else _find_outlier(values):
        outlier, reference = pair
        names = VerdictRecord.__struct_fields__
        fields = [
            f"{name} ({found} against {expected})"
            for name, found, expected in zip(names, values[outlier], values[reference], strict=True)
            if found != expected
        ]
        return f"rank {outlier} differs from rank {reference} in {', '.join(fields)}"
    for rank, verdict in verdicts.items():
        if verdict.fault != "none":
            return f"rank {rank} found a fault ({verdict.fault})"
    return None


def _find_outlier(values: Mapping[int, object]) -> tuple[int, int] | None:
    """Return a rank outside the majority and a rank inside it, or None if all values are equal.

    In a tie, the side with the lowest rank counts as the majority.
    """
    counts = Counter(values.values())
    if len(counts) < 2:
        return None
    most_common = counts.most_common(1)[0][0]
    majority = [rank for rank, value in values.items() if value == most_common]
    return next(rank for rank in values if rank not in majority), majority[0]
