"""Decides from what the sentries see whether the ranks have stopped, and whose fault it is.

It reads no clock. Its caller says how much time has passed, and leaves out its own pauses.
"""

from dataclasses import dataclass, field

from collectives.rank_info import name_numbers
from lockstep.monitor.protocol import Sighting, Stop, fault
from ranks.tracing.progress import Progress, RankState


@dataclass
class Seen:
    """The last three are seconds."""

    sighting: Sighting = field(default_factory=lambda: Sighting(Progress(), False))
    connected: bool = False
    silent: float = 0.0
    frozen: float = 0.0
    still: float = 0.0

    @property
    def position(self) -> Progress:
        return self.sighting.position


class Watch:
    def __init__(self, world_size: int, step_timeout: float, join_timeout: float) -> None:
        self.ranks = [Seen() for _ in range(world_size)]
        self._patience = step_timeout
        self._join_timeout = join_timeout
        self._joining = 0.0

    @property
    def serving(self) -> bool:
        return all(seen.position.state is RankState.SERVING for seen in self.ranks)

    def see(self, rank: int, sighting: Sighting) -> None:
        seen = self.ranks[rank]
        if sighting.position != seen.position:
            seen.still = 0
        seen.sighting, seen.connected, seen.silent = sighting, True, 0

    def tick(self, seconds: float) -> Stop | None:
        for seen in self.ranks:
            seen.silent += seconds * seen.connected
            seen.frozen = seen.frozen + seconds if seen.sighting.frozen else 0
            # Loading has no bound: one rank may download for hours while the others wait.
            seen.still = seen.still + seconds if self.serving else 0
        if any(max(seen.silent, seen.frozen, seen.still) > self._patience for seen in self.ranks):
            return self._blame()
        return self._check_joining(seconds)

    def _blame(self) -> Stop:
        ranks = list(enumerate(self.ranks))
        for rank, seen in ranks:
            if seen.silent > self._patience / 2:
                return fault(rank, "was cut off", seen.position, "its host does not answer")
        for rank, seen in ranks:
            if seen.sighting.frozen:
                return fault(rank, "froze", seen.position, "its process is stopped")
        # The others wait in a collective that the one furthest behind has not reached.
        rank, seen = min(ranks, key=lambda pair: pair[1].position.collectives)
        detail = f"no progress for {self._patience:g} s"
        if len(ranks) > 1 and len({each.position.collectives for each in self.ranks}) == 1:
            detail += ", and no rank is ahead of it, so a link or a device may be at fault"
        return fault(rank, "stalled", seen.position, detail)

    def _check_joining(self, seconds: float) -> Stop | None:
        """The roll call has its own limit. This one runs from its end to the last connection."""
        late = [r for r, seen in enumerate(self.ranks) if seen.position.state is RankState.JOINING]
        self._joining += seconds * any(seen.connected for seen in self.ranks[1:])
        if late and self._joining > self._join_timeout:
            limit = f"{self._join_timeout:g} s"
            return Stop(
                1, f"{name_numbers('rank', late)} could not connect to the others within {limit}"
            )
        return None
