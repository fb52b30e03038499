"""How far a rank has come. The monitors compare this to find which rank holds the others up."""

import enum

import msgspec


class RankState(enum.IntEnum):
    JOINING = 0
    LOADING = 1
    CONNECTING = 2
    CAPTURING = 3
    WARMING_UP = 4
    SERVING = 5
    UPDATING = 6  # Running a command between two steps.


# The stages of start-up that follow loading. The ranks go through them together, and so can hang.
JOINT_STAGES = {
    RankState.CONNECTING: "setting up NCCL or shared memory",
    RankState.CAPTURING: "capturing CUDA graphs",
    RankState.WARMING_UP: "running the warm-up step",
}


class Progress(msgspec.Struct, frozen=True):
    state: RankState = RankState.JOINING
    collectives: int = 0  # How many it has reached, counting idle heartbeats.
    step: int = 0
    phase: str = "start"
    work: int = 0  # It rises while weights are read or received.

    def __str__(self) -> str:
        if self.state is not RankState.SERVING:
            return f"while {JOINT_STAGES.get(self.state, self.state.name.lower())}"
        return f"in {self.phase} of step {self.step}"
