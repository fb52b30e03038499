"""`lockstep explain`: compares the ranks' flight records, and names where they part."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from collectives.rank_info import name_numbers
from lockstep.monitor.flight_records import FORMAT, PATTERN, Flight, Step, Verdict, usual_folder

LARGEST_FILE = 256 << 20


class Unreadable(Exception):
    pass


class _Versioned(msgspec.Struct):
    format: int


def explain(paths: list[Path]) -> int:
    """The exit status is 0 if there was a record, and every file could be read."""
    paths = paths or [usual_folder()]
    incidents: dict[tuple[str, float], dict[int, Flight]] = defaultdict(dict)
    problems = []
    for path in paths:
        for file in sorted(path.rglob(PATTERN.format("*"))) if path.is_dir() else [path]:
            try:
                flight = _read(file)
            except Unreadable as error:
                problems.append(f"cannot read {file}: {error}")
                continue
            step = float("inf") if flight.mismatch is None else flight.mismatch
            incidents[flight.run, step][flight.rank] = flight
    if not (incidents or problems):
        problems.append(f"there is no flight record in {', '.join(map(str, paths))}")
    for key in sorted(incidents):
        for line in _account(dict(sorted(incidents[key].items()))):
            print(line if line.isprintable() else ascii(line))
        print()
    for problem in problems:
        print(f"lockstep: {problem}", file=sys.stderr)
    return int(bool(problems))


def _read(path: Path) -> Flight:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise Unreadable(f"it is over {LARGEST_FILE} bytes")
        data = path.read_bytes()
        if (found := msgspec.json.decode(data, type=_Versioned).format) != FORMAT:
            raise Unreadable(f"it has format {found}, and this release reads format {FORMAT}")
        return msgspec.json.decode(data, type=Flight)
    except OSError as error:
        raise Unreadable(error.strerror) from None
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise Unreadable(f"it is not a flight record ({error})") from None


def _account(flights: dict[int, Flight]) -> Iterator[str]:
    first = next(iter(flights.values()))
    when = "" if first.mismatch is None else f" in step {first.mismatch}"
    yield f"Run {first.run}: {first.cause}{when}"
    for cause in sorted({flight.cause for flight in flights.values()} - {first.cause}):
        yield f"  Also reported: {cause}"
    if missing := [rank for rank in range(min(first.ranks, 4096)) if rank not in flights]:
        yield f"  No record from {name_numbers('rank', missing)}. Each host keeps its own."

    by_step: dict[int, dict[int, Step]] = defaultdict(dict)
    for rank, flight in flights.items():
        for step in flight.steps:
            by_step[step.step][rank] = step
    found = [f"step {n}: {each}" for n in sorted(by_step) for each in _differences(by_step[n])]
    for number, difference in enumerate(found):
        yield f"  {'Then in' if number else 'First difference in'} {difference}"
    if not found:
        yield f"  No difference in the {len(by_step)} recorded steps."
    for rank, flight in flights.items() if first.mismatch is None else ():
        yield f"  Rank {rank} was {flight.position}."


def _differences(steps: dict[int, Step]) -> Iterator[str]:
    if odd := _odd({rank: step.plan_digest for rank, step in steps.items()}):
        yield f"rank {odd[0]} had another plan than rank {odd[1]}."
        return
    lengths = {rank: len(step.collectives) for rank, step in steps.items()}
    for index in range(max(lengths.values())):
        reached = {rank: s.collectives[index] for rank, s in steps.items() if index < lengths[rank]}
        if odd := _odd(reached):
            yield f"rank {odd[0]} ran {reached[odd[0]]} where rank {odd[1]} ran {reached[odd[1]]}."
            return
        if late := [rank for rank in steps if rank not in reached]:
            tag = next(iter(reached.values()))
            yield f"{name_numbers('rank', late)} did not reach collective {index + 1}, {tag}."
            return
    verdicts = (step.verdicts for step in steps.values() if step.verdicts)
    ranks = [rank for rank, step in steps.items() if step.verdicts]
    for planned, *claims in zip(next(iter(steps.values())).plan, *verdicts, strict=False):
        if said := _disagreement(dict(zip(ranks, claims, strict=True))):
            yield f"{said}, for request {planned.request}."


def _disagreement(claims: dict[int, Verdict]) -> str | None:
    values = {rank: msgspec.structs.astuple(claim) for rank, claim in claims.items()}
    if odd := _odd(values):
        fields = zip(Verdict.__struct_fields__, values[odd[0]], values[odd[1]], strict=True)
        parts = [
            f"{name} ({ours} against {usual})" for name, ours, usual in fields if ours != usual
        ]
        return f"rank {odd[0]} differs from rank {odd[1]} in {', '.join(parts)}"
    faulty = (f"rank {r} found a fault ({c.fault})" for r, c in claims.items() if c.fault != "none")
    return next(faulty, None)


def _odd(values: Mapping[int, object]) -> tuple[int, int] | None:
    """A rank outside the majority, and one inside it. A tie goes to the lowest rank's side."""
    counts = Counter(values.values())
    if len(counts) < 2:
        return None
    usual = counts.most_common(1)[0][0]
    inside = [rank for rank, value in values.items() if value == usual]
    return next(rank for rank in values if rank not in inside), inside[0]
