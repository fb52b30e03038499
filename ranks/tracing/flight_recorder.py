"""A rank's position and its last steps, in memory that another process can read.

So they are known even of a rank that is frozen or dead. Steps are kept as the bytes that the step
makes anyway, in a ring, and are taken apart only after a fault.
"""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from collectives.order import Phase, Tag
from ranks.crosscheck.results import ResultShape
from ranks.crosscheck.verdict import RankResults
from ranks.tracing.progress import Progress, RankState
from scheduler.step_plan import StepPlan

RING_BYTES = 4 << 20
# A live rank goes on while its record is fetched, so far more steps are kept than are written out.
KEPT_STEPS = 1024
# The words before the ring. After them comes where each kept step starts.
STAGE, COLLECTIVES, STEP, PHASE, WRITTEN, STEPS, STARTS = range(7)
HEADER_BYTES = 8 * (STARTS + KEPT_STEPS)
SIZE = HEADER_BYTES + RING_BYTES

FRAME = struct.Struct("<cI")  # A kind, and the length of what follows.
TAG = struct.Struct("<4q")
EXTENT = struct.Struct("<3q")


@dataclass
class RecordedStep:
    """As much of a step as the rank got through."""

    plan: StepPlan
    collectives: list[Tag] = field(default_factory=list)
    results: tuple[ResultShape, RankResults] | None = None


class FlightRecorder:
    def __init__(self, memory: mmap.mmap | bytearray | None = None) -> None:
        self._memory = memoryview(memory or mmap.mmap(-1, SIZE))
        self._words = self._memory[:HEADER_BYTES].cast("q")
        self._ring = self._memory[HEADER_BYTES:]

    def set_state(self, stage: RankState) -> None:
        self._words[STAGE] = stage

    def enter(self, step: int, phase: Phase) -> None:
        self._words[STEP], self._words[PHASE] = step, phase

    def collective(self, tag: Tag) -> None:
        self._words[COLLECTIVES] += 1
        if tag.phase > Phase.ANNOUNCE:  # Or idleness would push the last steps out.
            self._append(b"c", TAG.pack(tag.step, tag.phase, tag.kind, tag.size))

    def plan(self, message: bytes) -> None:
        words, start = self._words, self._words[WRITTEN]
        self._append(b"p", message)
        words[STARTS + words[STEPS] % KEPT_STEPS] = start
        words[STEPS] += 1

    def results(self, extent: ResultShape, report: bytes) -> None:
        self._append(b"r", EXTENT.pack(*extent) + report)

    def _append(self, kind: bytes, payload: bytes) -> None:
        data, written = FRAME.pack(kind, len(payload)) + payload, self._words[WRITTEN]
        at, size = written % len(self._ring), len(data)
        if at + size <= len(self._ring):
            self._ring[at : at + size] = data
        elif size <= len(self._ring):
            room = len(self._ring) - at
            self._ring[at:], self._ring[: size - room] = data[:room], data[room:]
        self._words[WRITTEN] = written + size

    def progress(self) -> Progress:
        stage, collectives, step, phase = self._words[:WRITTEN]
        return Progress(RankState(stage), collectives, step, Phase(phase).name.lower())

    def steps(self) -> list[RecordedStep]:
        """Oldest first. The rank may be writing meanwhile."""
        words = self._words.tolist()
        ring, size = bytes(self._ring), len(self._ring)
        # What was written during the copy, or is half written now, has overwritten the oldest.
        oldest, end = self._words[WRITTEN] - size // 2, words[WRITTEN]
        kept = range(max(words[STEPS] - KEPT_STEPS + 1, 0), words[STEPS])
        starts = (words[STARTS + number % KEPT_STEPS] for number in kept)
        start = next((at for at in starts if at >= oldest), end)
        return _parsed((ring + ring)[start % size :][: end - start])


def _parsed(data: bytes) -> list[RecordedStep]:
    steps: list[RecordedStep] = []
    for kind, payload in _frames(data):
        if kind == b"p":
            steps.append(RecordedStep(msgspec.msgpack.decode(payload, type=StepPlan)))
        elif kind == b"c":
            steps[-1].collectives.append(Tag(*TAG.unpack(payload)))
        else:
            report = msgspec.msgpack.decode(payload[EXTENT.size :], type=RankResults)
            steps[-1].results = ResultShape(*EXTENT.unpack_from(payload)), report
    return steps


def _frames(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 0
    while at < len(data):
        kind, length = FRAME.unpack_from(data, at)
        at += FRAME.size + length
        yield kind, data[at - length : at]
