"""How far a rank has come."""

import enum

import msgspec


class Stage(enum.IntEnum):
    JOINING = 0
    LOADING = 1
    SERVING = 2


class Position(msgspec.Struct, frozen=True):
    stage: Stage = Stage.JOINING
    collectives: int = 0  # Reached so far, idle ones too.
    step: int = 0
    phase: str = "start"

    def __str__(self) -> str:
        if self.stage is not Stage.SERVING:
            return f"while {self.stage.name.lower()}"
        return f"in {self.phase} of step {self.step}"
