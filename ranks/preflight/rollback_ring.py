"""Chooses the depth of the decode-rollback ring.

The ring holds each sequence's last few saved recurrent states, so that a sequence whose output has
begun to loop can be rolled back. When memory is short the ring shrinks, never the batch size.
"""

from dataclasses import dataclass

from lockstep.ranks.preflight.inputs import PlanInputs
from lockstep.ranks.preflight.units import format_bytes

DEFAULT_DEPTH = 8
FALLBACK_DEPTHS = (8, 4, 2, 1, 0)
DEPTH_FLAG = "--ssm-decode-ring-slots"


def requested_depth(inputs: PlanInputs) -> int:
    """Return the depth that the options ask for, whether or not it fits."""
    options = inputs.options
    if not inputs.recurrent:
        return 0
    if options.ssm_decode_ring_slots is not None:
        return options.ssm_decode_ring_slots
    return (
        DEFAULT_DEPTH if options.content_loop_watchdog and inputs.speculative_method != "mtp" else 0
    )


@dataclass(frozen=True)
class RollbackRing:
    """The figures that decide the ring's depth, and the words that explain the decision."""

    requested: int
    pinned: bool  # The user gave the depth, so it is that or a refusal.
    batch_size: int
    state_bytes: int
    headroom: int  # The bytes predicted to be left for the ring and the KV cache after loading.
    kv_floor: int  # The bytes of `headroom` that the ring must leave to the KV cache.

    def bytes_at(self, depth: int) -> int:
        return depth * self.batch_size * self.state_bytes

    @property
    def depth(self) -> int:
        """The requested depth if it fits, or else the largest fallback that does."""
        if self.pinned or self.bytes_at(self.requested) == 0:
            return self.requested
        for depth in (self.requested, *FALLBACK_DEPTHS):
            if depth <= self.requested and self.bytes_at(depth) + self.kv_floor <= self.headroom:
                return depth
        # Even depth 0 misses the floor, but a smaller KV cache may still do.
        return 0

    @property
    def decision(self) -> str:
        """The line for the log: the depth, its arithmetic, and what it was held against."""
        requested = "pinned" if self.pinned else f"{self.requested} asked for"
        return (
            f"decode ring: {self._formula(self.depth)} ({requested}); predicted headroom after "
            f"loading is {format_bytes(self.headroom)}, of which KV keeps at least "
            f"{format_bytes(self.kv_floor)}"
        )

    @property
    def warning(self) -> str | None:
        """The warning for a ring that is shallower than was requested."""
        if self.depth == self.requested:
            return None
        return (
            f"the decode ring shrinks to {self._formula(self.depth)}, from "
            f"{self._formula(self.requested)}; {DEPTH_FLAG} {self.requested} pins it"
        )

    def _formula(self, depth: int) -> str:
        return (
            f"{depth} slots x {self.batch_size} sequences x {format_bytes(self.state_bytes)} = "
            f"{format_bytes(self.bytes_at(depth))}"
        )
