"""The failure detector, on made-up heartbeats from three ranks."""

import pytest

from lockstep.monitor.failure_detector import FailureDetector
from lockstep.monitor.protocol import RankHeartbeat
from lockstep.ranks.tracing.progress import Progress, RankState

TICK = 0.25
CONNECTING, CAPTURING, WARMING_UP = RankState.CONNECTING, RankState.CAPTURING, RankState.WARMING_UP


def at(collectives, frozen=False, state=RankState.SERVING):
    """Return the heartbeat of a rank that has reached this many collectives."""
    return RankHeartbeat(Progress(state, collectives, 7, "verify"), frozen)


def detect(heartbeats, seconds=100):
    """Return when a fault is detected and its cause, or None if there is none.

    `heartbeats(tick)` returns each rank's heartbeat, or None for a rank that is silent.
    """
    detector = FailureDetector(3, step_timeout=2, join_timeout=10)
    for tick in range(int(seconds / TICK)):
        for rank, heartbeat in enumerate(heartbeats(tick)):
            if heartbeat:
                detector.on_heartbeat(rank, heartbeat)
        if stop := detector.tick(TICK):
            return (tick + 1) * TICK, stop.cause
    return None


def loading(frozen=False):
    return at(3, frozen, RankState.LOADING)


@pytest.mark.parametrize(
    "heartbeats",
    [
        lambda tick: [at(tick // 7)] * 3,  # One endless step, in which each layer is slow.
        lambda tick: [loading()] * 3,
        lambda tick: [at(4), at(4), loading()],
        lambda tick: [at(tick // 39, state=CAPTURING)] * 3,  # Each layer takes long to compile.
        lambda tick: [at(0, state=CAPTURING) if 360 < tick < 399 else loading()] * 3,
        lambda tick: [at(tick), at(tick, frozen=tick % 8 < 6), None if tick % 6 else at(tick)],
    ],
)
def test_progress_however_slow_is_no_fault(heartbeats):
    assert detect(heartbeats) is None


@pytest.mark.parametrize(
    ("heartbeats", "seconds", "cause"),
    [
        (lambda t: [at(9), at(9), at(8)], 2.25, "rank 2 stalled in verify of step 7: no progress"),
        (lambda t: [at(8), at(9), at(9)], 2.25, "rank 0 stalled"),
        (lambda t: [at(9)] * 3, 2.25, "a link or a device may be at fault"),
        (lambda t: [at(8), at(9, frozen=True), at(9)], 2.25, "rank 1 froze in verify of step 7"),
        (lambda t: [at(8), at(9), None if t else at(9)], 2.25, "rank 2 was cut off in verify"),
        (lambda t: [loading(), loading(True), loading()], 2.25, "rank 1 froze while loading"),
        (lambda t: [loading(), loading(), None], 10.25, "rank 2 could not connect"),
    ],
)
def test_the_faulty_rank_is_named_in_time(heartbeats, seconds, cause):
    when, found = detect(heartbeats)
    assert when == seconds
    assert cause in found


@pytest.mark.parametrize(
    ("positions", "cause"),
    [
        ([(CONNECTING, 0)] * 3, "all ranks stalled while setting up NCCL or shared memory: no"),
        ([(CAPTURING, 0), (CONNECTING, 0), (CAPTURING, 0)], "rank 1 stalled while setting up NCCL"),
        ([(CAPTURING, 6), (CAPTURING, 6), (CAPTURING, 5)], "rank 2 stalled while capturing CUDA"),
        ([(WARMING_UP, 1), (WARMING_UP, 2), (WARMING_UP, 2)], "rank 0 stalled while running the"),
        ([(RankState.LOADING, 0), (WARMING_UP, 2), (WARMING_UP, 2)], "rank 1 stalled"),
    ],
)
def test_a_hang_after_loading_names_its_stage_after_the_join_timeout(positions, cause):
    when, found = detect(lambda tick: [at(count, state=state) for state, count in positions])
    assert when == 10.25
    assert found.startswith(cause)
