"""Decides from the ranks' heartbeats whether the server is stuck, and which rank is at fault."""

from dataclasses import dataclass, field

from lockstep.collectives.rank_info import name_numbers
from lockstep.monitor.protocol import RankHeartbeat, Stop, rank_fault
from lockstep.ranks.tracing.progress import JOINT_STAGES, Progress, RankState

COMMAND_GRACE_SECONDS = 20


@dataclass
class RankHealth:
    """A rank's last heartbeat, and how long each sign of trouble has lasted."""

    heartbeat: RankHeartbeat = field(default_factory=lambda: RankHeartbeat(Progress(), False))
    connected: bool = False  # Whether any heartbeat has arrived yet.
    silent_seconds: float = 0.0  # Since the last heartbeat.
    frozen_seconds: float = 0.0  # Since the rank's process was stopped.
    stalled_seconds: float = 0.0  # Since the rank's progress last changed.

    @property
    def progress(self) -> Progress:
        return self.heartbeat.progress


class FailureDetector:
    """Tracks the health of all ranks, for rank 0's monitor.

    It reads no clock. The caller says how much time has passed, and leaves out its own pauses.
    """

    def __init__(self, world_size: int, step_timeout: float, join_timeout: float) -> None:
        self.ranks = [RankHealth() for _ in range(world_size)]
        self._step_timeout = step_timeout
        self._join_timeout = join_timeout
        self._joining_seconds = 0.0
        self._start_up_stalled_seconds = 0.0  # Since any rank's progress last changed.

    def on_heartbeat(self, rank: int, heartbeat: RankHeartbeat) -> None:
        health = self.ranks[rank]
        if heartbeat.progress != health.progress:
            health.stalled_seconds = self._start_up_stalled_seconds = 0
        health.heartbeat = heartbeat
        health.connected = True
        health.silent_seconds = 0

    def tick(self, seconds: float) -> Stop | None:
        """Advance the time by `seconds`, and return the fault if a timeout has passed."""
        all_serving = all(health.progress.state is RankState.SERVING for health in self.ranks)
        longest = 0.0
        for health in self.ranks:
            if health.connected:
                health.silent_seconds += seconds
            frozen = health.heartbeat.frozen
            health.frozen_seconds = health.frozen_seconds + seconds if frozen else 0
            # Loading has no timeout: one rank may download for hours while the others wait.
            health.stalled_seconds = health.stalled_seconds + seconds if all_serving else 0
            longest = max(
                longest, health.silent_seconds, health.frozen_seconds, health.stalled_seconds
            )
        if longest > self._step_timeout:
            return self._blame()
        return self._check_joining(seconds) or self._check_joint_stages(seconds)

    def _blame(self) -> Stop:
        """Name the faulty rank. One bad rank stalls all the others, so a stall is checked last."""
        ranks = list(enumerate(self.ranks))
        for rank, health in ranks:
            if health.silent_seconds > self._step_timeout / 2:
                return rank_fault(rank, "was cut off", health.progress, "its host does not answer")
        for rank, health in ranks:
            if health.heartbeat.frozen:
                return rank_fault(rank, "froze", health.progress, "its process is stopped")
        # The other ranks are waiting in a collective that the one furthest behind has not reached.
        rank, health = min(ranks, key=lambda pair: pair[1].progress.collectives)
        detail = f"no progress for {self._step_timeout:g} s"
        if len(ranks) > 1 and len({each.progress.collectives for each in self.ranks}) == 1:
            detail += ", and no rank is ahead of it, so a link or a device may be at fault"
        return rank_fault(rank, "stalled", health.progress, detail)

    def _check_joining(self, seconds: float) -> Stop | None:
        """Limit the time from the end of the rendezvous until all ranks are connected.

        The rendezvous enforces its own timeout. It has ended once any worker's monitor is here.
        """
        if any(health.connected for health in self.ranks[1:]):
            self._joining_seconds += seconds
        late = [
            rank
            for rank, health in enumerate(self.ranks)
            if health.progress.state is RankState.JOINING
        ]
        if late and self._joining_seconds > self._join_timeout:
            names, timeout = name_numbers("rank", late), self._join_timeout
            return Stop(1, f"{names} could not connect to the others within {timeout:g} s")
        return None

    def _check_joint_stages(self, seconds: float) -> Stop | None:
        """Limit the time without progress from the end of loading to the end of the warm-up step.

        Kernels are compiled in these stages, so the step timeout alone would be too short. The rest
        of a command is limited likewise, but to little more than one wait for a trainer.
        """
        reached = {
            rank: health.progress
            for rank, health in enumerate(self.ranks)
            if health.progress.state in (*JOINT_STAGES, RankState.UPDATING)
        }
        if not reached:
            return None
        self._start_up_stalled_seconds += seconds
        timeout = max(self._join_timeout, self._step_timeout)
        if all(each.state is RankState.UPDATING for each in reached.values()):
            timeout = self._step_timeout + COMMAND_GRACE_SECONDS
        if self._start_up_stalled_seconds <= timeout:
            return None
        positions = {rank: (each.state, each.collectives) for rank, each in reached.items()}
        rank = min(positions, key=positions.__getitem__)
        detail = f"no progress for {timeout:g} s"
        if len(reached) == len(self.ranks) > 1 and len(set(positions.values())) == 1:
            detail += ", and no rank is ahead, so a link or a device may be at fault"
            return Stop(1, f"all ranks stalled {reached[rank]}: {detail}")
        return rank_fault(rank, "stalled", reached[rank], detail)
