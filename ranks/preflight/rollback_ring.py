"""The depth of the decode-rollback ring. Depth yields to memory; concurrency does not."""

from dataclasses import dataclass

from ranks.preflight.inputs import PlanInputs
from ranks.preflight.units import format_bytes

LADDER = (8, 4, 2, 1, 0)
PIN = "--ssm-decode-ring-slots"


def depth_asked(case: PlanInputs) -> int:
    options = case.options
    if not case.recurrent:
        return 0
    if options.ssm_decode_ring_slots is not None:
        return options.ssm_decode_ring_slots
    return LADDER[0] if options.content_loop_watchdog and case.method != "mtp" else 0


@dataclass(frozen=True)
class RollbackRing:
    asked: int
    pinned: bool
    batch: int
    state_bytes: int
    # The yardstick: what is left for the ring and KV after loading or, if the weights' size is
    # not known, of the memory that is free before it.
    predicted: bool
    headroom: int
    floor: int  # Of KV cache.

    def size(self, depth: int) -> int:
        return depth * self.batch * self.state_bytes

    @property
    def depth(self) -> int:
        if self.pinned or not self.size(self.asked):
            return self.asked
        for depth in (self.asked, *LADDER):
            if depth <= self.asked and self.size(depth) + self.floor <= self.headroom:
                return depth
        # Before loading, the ring is then not the cause, and the refusal should show it whole.
        return 0 if self.predicted else self.asked

    def formula(self, depth: int) -> str:
        return (
            f"{depth} slots x {self.batch} sequences x {format_bytes(self.state_bytes)} = "
            f"{format_bytes(self.size(depth))}"
        )

    @property
    def decision(self) -> str:
        yardstick = (
            f"predicted headroom after loading is {format_bytes(self.headroom)}, of which KV keeps at "
            f"least {format_bytes(self.floor)}"
            if self.predicted
            else f"the weights' size is not known, so the yardstick is the {format_bytes(self.headroom)} "
            "left of the memory that is free before loading"
        )
        asked = "pinned" if self.pinned else f"{self.asked} asked for"
        return f"decode ring: {self.formula(self.depth)} ({asked}); {yardstick}"

    @property
    def warning(self) -> str | None:
        if self.depth == self.asked:
            return None
        return (
            f"the decode ring shrinks to {self.formula(self.depth)}, from "
            f"{self.formula(self.asked)}; {PIN} {self.asked} pins it"
        )
