"""Keeps a rank's progress and its last steps in memory that its monitor process can read.

So they are known even when the rank is frozen or dead. A step is stored as the bytes that it
produces anyway, in a ring buffer, and is decoded only after a fault.
"""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from lockstep.collectives.order import Phase, Tag
from lockstep.ranks.crosscheck.results import ResultShape
from lockstep.ranks.crosscheck.verdict import RankResults
from lockstep.ranks.tracing.progress import Progress, RankState
from lockstep.scheduler.step_plan import StepPlan

RING_BYTES = 4 << 20
# A live rank goes on while its record is fetched, so far more steps are kept than are written out.
KEPT_STEPS = 1024
# Indices into the header, which is of 64-bit words. From STEP_OFFSETS on it holds the offset at
# which each kept step starts. Offsets count all bytes ever written, and do not wrap.
STATE, COLLECTIVES, STEP, PHASE, WORK, BYTES_WRITTEN, STEPS_WRITTEN, STEP_OFFSETS = range(8)
HEADER_BYTES = 8 * (STEP_OFFSETS + KEPT_STEPS)
SIZE = HEADER_BYTES + RING_BYTES

# The ring holds frames: a kind, the length of the payload, and the payload.
FRAME_HEADER = struct.Struct("<cI")
PLAN_FRAME, COLLECTIVE_FRAME, RESULTS_FRAME = b"p", b"c", b"r"
TAG = struct.Struct("<4q")
RESULT_SHAPE = struct.Struct("<5q")


@dataclass
class RecordedStep:
    """As much of a step as the rank got through."""

    plan: StepPlan
    collectives: list[Tag] = field(default_factory=list)
    results: tuple[ResultShape, RankResults] | None = None


class FlightRecorder:
    """The rank calls the methods that write. Its monitor calls `progress` and `steps`."""

    def __init__(self, memory: mmap.mmap | bytearray | None = None) -> None:
        view = memoryview(memory or mmap.mmap(-1, SIZE))
        self._header = view[:HEADER_BYTES].cast("q")
        self._ring = view[HEADER_BYTES:]

    def set_state(self, state: RankState) -> None:
        self._header[STATE] = state

    def enter(self, step: int, phase: Phase) -> None:
        self._header[STEP], self._header[PHASE] = step, phase

    def worked(self) -> None:
        """Show progress in a stretch that has no collectives."""
        self._header[WORK] += 1

    def collective(self, tag: Tag) -> None:
        self._header[COLLECTIVES] += 1
        if tag.phase > Phase.ANNOUNCE:  # An idle rank's heartbeats would push the last steps out.
            self._append(COLLECTIVE_FRAME, TAG.pack(tag.step, tag.phase, tag.kind, tag.size))

    def plan(self, message: bytes) -> None:
        """Begin a step, with its encoded `StepPlan`."""
        header, offset = self._header, self._header[BYTES_WRITTEN]
        self._append(PLAN_FRAME, message)
        header[STEP_OFFSETS + header[STEPS_WRITTEN] % KEPT_STEPS] = offset
        header[STEPS_WRITTEN] += 1

    def results(self, shape: ResultShape, message: bytes) -> None:
        """Record the step's encoded `RankResults`. A later call replaces them."""
        self._append(RESULTS_FRAME, RESULT_SHAPE.pack(*shape) + message)

    def progress(self) -> Progress:
        state, collectives, step, phase, work = self._header[:BYTES_WRITTEN]
        return Progress(RankState(state), collectives, step, Phase(phase).name.lower(), work)

    def steps(self) -> list[RecordedStep]:
        """Decode the kept steps, oldest first. The rank may be writing meanwhile."""
        header = self._header.tolist()
        ring, size = bytes(self._ring), len(self._ring)
        # The oldest data may have been overwritten during the copy, or by a frame that is half
        # written now. So only the newer half of the ring is trusted.
        oldest, end = self._header[BYTES_WRITTEN] - size // 2, header[BYTES_WRITTEN]
        kept = range(max(header[STEPS_WRITTEN] - KEPT_STEPS + 1, 0), header[STEPS_WRITTEN])
        offsets = (header[STEP_OFFSETS + number % KEPT_STEPS] for number in kept)
        start = next((offset for offset in offsets if offset >= oldest), end)
        return _decode_steps((ring + ring)[start % size :][: end - start])

    def _append(self, kind: bytes, payload: bytes) -> None:
        frame = FRAME_HEADER.pack(kind, len(payload)) + payload
        written, size = self._header[BYTES_WRITTEN], len(frame)
        offset = written % len(self._ring)
        if offset + size <= len(self._ring):
            self._ring[offset : offset + size] = frame
        elif size <= len(self._ring):
            cut = len(self._ring) - offset
            self._ring[offset:], self._ring[: size - cut] = frame[:cut], frame[cut:]
        self._header[BYTES_WRITTEN] = written + size


def _decode_steps(data: bytes) -> list[RecordedStep]:
    steps: list[RecordedStep] = []
    for kind, payload in _frames(data):
        if kind == PLAN_FRAME:
            steps.append(RecordedStep(msgspec.msgpack.decode(payload, type=StepPlan)))
        elif kind == COLLECTIVE_FRAME:
            steps[-1].collectives.append(Tag(*TAG.unpack(payload)))
        else:
            results = msgspec.msgpack.decode(payload[RESULT_SHAPE.size :], type=RankResults)
            steps[-1].results = ResultShape(*RESULT_SHAPE.unpack_from(payload)), results
    return steps


def _frames(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset = 0
    while offset < len(data):
        kind, length = FRAME_HEADER.unpack_from(data, offset)
        offset += FRAME_HEADER.size + length
        yield kind, data[offset - length : offset]
