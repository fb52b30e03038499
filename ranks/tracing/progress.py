"""How far a rank has come. The monitors compare this to find which rank holds the others up."""

import enum

import msgspec


class RankState(enum.IntEnum):
    JOINING = 0
    LOADING = 1
    SERVING = 2


class Progress(msgspec.Struct, frozen=True):
    state: RankState = RankState.JOINING
    collectives: int = 0  # How many it has reached, counting idle heartbeats.
    step: int = 0
    phase: str = "start"

    def __str__(self) -> str:
        if self.state is not RankState.SERVING:
            return f"while {self.state.name.lower()}"
        return f"in {self.phase} of step {self.step}"
