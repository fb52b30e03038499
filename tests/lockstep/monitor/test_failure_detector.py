import pytest

from lockstep.monitor.failure_detector import Watch
from lockstep.monitor.protocol import Sighting
from ranks.tracing.progress import Progress, RankState

TICK = 0.25


def at(collectives, frozen=False, stage=RankState.SERVING):
    return Sighting(Progress(stage, collectives, 7, "verify"), frozen)


def verdict(sightings, seconds=100):
    """`sightings` gives each rank's at a tick, or None. Returns the time and the cause."""
    watch = Watch(3, step_timeout=2, join_timeout=10)
    for tick in range(int(seconds / TICK)):
        for rank, sighting in enumerate(sightings(tick)):
            if sighting:
                watch.see(rank, sighting)
        if stop := watch.tick(TICK):
            return (tick + 1) * TICK, stop.cause
    return None


def loading(frozen=False):
    return at(3, frozen, RankState.LOADING)


@pytest.mark.parametrize(
    "sightings",
    [
        lambda tick: [at(tick // 7)] * 3,  # One step that takes for ever, a slow layer at a time.
        lambda tick: [loading()] * 3,
        lambda tick: [at(4), at(4), loading()],
        lambda tick: [at(tick), at(tick, frozen=tick % 8 < 6), None if tick % 6 else at(tick)],
    ],
)
def test_progress_however_slow_is_no_fault(sightings):
    assert verdict(sightings) is None


@pytest.mark.parametrize(
    ("sightings", "seconds", "cause"),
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
def test_the_culprit_is_named_in_time(sightings, seconds, cause):
    when, found = verdict(sightings)
    assert when == seconds
    assert cause in found
