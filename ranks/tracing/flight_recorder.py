"""Keeps a rank's progress and its last steps in memory that its monitor process can read.

So they are known even when the rank is frozen or dead. A step is stored as the bytes that it
produces anyway, in a ring buffer, and is decoded only after a fault.
"""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np

from lockstep.collectives.order import Phase, Tag
from lockstep.ranks.crosscheck.results import ResultShape
from lockstep.ranks.crosscheck.verdict import RankResults
from lockstep.ranks.runner.slot_table import Rows
from lockstep.ranks.tracing.progress import Progress, RankState
from lockstep.scheduler.step_plan import StepPlan, int32s

RING_BYTES = 4 << 20
# A live rank goes on while its record is fetched, so far more steps are kept than are written out.
KEPT_STEPS = 1024
# Indices into the header, which is of 64-bit words. From STEP_OFFSETS on it holds the offset at
# which each kept step starts. Offsets count all bytes ever written, and do not wrap.
STATE, COLLECTIVES, STEP, PHASE, WORK, BYTES_WRITTEN, STEPS_WRITTEN, STEP_OFFSETS = range(8)
HEADER_BYTES = 8 * (STEP_OFFSETS + KEPT_STEPS)
SIZE = HEADER_BYTES + RING_BYTES

# The ring holds frames: a kind, a step, the length of the payload, and the payload. The frames of
# two steps mingle, since one is launched before the other has ended.
FRAME_HEADER = struct.Struct("<cqI")
PLAN_FRAME, ROWS_FRAME, COLLECTIVE_FRAME, RESULTS_FRAME = b"p", b"t", b"c", b"r"
TAG = struct.Struct("<4q")
RESULT_SHAPE = struct.Struct("<5q")


@dataclass
class RecordedStep:
    """As much of a step as the rank got through."""

    plan: StepPlan
    # These are those of `Rows`.
    request_ids: list[str]
    start: np.ndarray
    tokens: np.ndarray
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
            self._append(
                COLLECTIVE_FRAME, tag.step, TAG.pack(tag.step, tag.phase, tag.kind, tag.size)
            )

    def plan(self, rows: Rows) -> None:
        """Begin a step."""
        header, offset = self._header, self._header[BYTES_WRITTEN]
        payload = msgspec.msgpack.encode((rows.plan, rows.request_ids.tolist()))
        self._append(PLAN_FRAME, rows.plan.step, payload)
        self._append_rows(rows)
        header[STEP_OFFSETS + header[STEPS_WRITTEN] % KEPT_STEPS] = offset
        header[STEPS_WRITTEN] += 1

    def results(self, rows: Rows, shape: ResultShape, message: bytes) -> None:
        """Record the step's encoded `RankResults`. A later call replaces them."""
        self._append_rows(rows)
        self._append(RESULTS_FRAME, rows.plan.step, RESULT_SHAPE.pack(*shape), message)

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

    def _append_rows(self, rows: Rows) -> None:
        self._append(ROWS_FRAME, rows.plan.step, rows.start.tobytes(), rows.tokens.tobytes())

    def _append(self, kind: bytes, step: int, *payload: bytes) -> None:
        frame = b"".join([FRAME_HEADER.pack(kind, step, sum(map(len, payload))), *payload])
        written, size = self._header[BYTES_WRITTEN], len(frame)
        offset = written % len(self._ring)
        if offset + size <= len(self._ring):
            self._ring[offset : offset + size] = frame
        elif size <= len(self._ring):
            cut = len(self._ring) - offset
            self._ring[offset:], self._ring[: size - cut] = frame[:cut], frame[cut:]
        self._header[BYTES_WRITTEN] = written + size


def _decode_steps(data: bytes) -> list[RecordedStep]:
    steps: dict[int, RecordedStep] = {}
    for kind, number, payload in _frames(data):
        if kind == PLAN_FRAME:
            plan, names = msgspec.msgpack.decode(payload, type=tuple[StepPlan, list[str]])
            steps[number] = RecordedStep(plan, names, plan.entries.start, int32s(b""))
        elif (step := steps.get(number)) is None:
            continue
        elif kind == ROWS_FRAME:
            step.start, step.tokens = np.split(int32s(payload), [step.plan.num_entries])
        elif kind == COLLECTIVE_FRAME:
            step.collectives.append(Tag(*TAG.unpack(payload)))
        else:
            results = msgspec.msgpack.decode(payload[RESULT_SHAPE.size :], type=RankResults)
            step.results = ResultShape(*RESULT_SHAPE.unpack_from(payload)), results
    return list(steps.values())


def _frames(data: bytes) -> Iterator[tuple[bytes, int, bytes]]:
    offset = 0
    while offset < len(data):
        kind, step, length = FRAME_HEADER.unpack_from(data, offset)
        offset += FRAME_HEADER.size + length
        yield kind, step, data[offset - length : offset]
