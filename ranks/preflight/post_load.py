"""Checks the plan again once the weights are loaded, before any pool is allocated."""

import structlog

from lockstep.model.errors import ModelError
from lockstep.ranks.preflight.available import AvailableMemory
from lockstep.ranks.preflight.planner import MemoryPlan
from lockstep.ranks.preflight.units import format_bytes

log = structlog.get_logger()


def check_after_load(
    plan: MemoryPlan, rank: int, weights_measured: int, memory: AvailableMemory
) -> None:
    """Log the predicted memory beside the measured, and raise if the rest no longer fits.

    `memory` is a new measurement, whose `free` includes what the weights took.
    """
    breakdown = plan.breakdown(rank)
    free_predicted = plan.sizes.inputs.memories[rank].free - breakdown.weights
    free_measured = memory.free - weights_measured
    log.info(
        "memory after loading",
        weights_predicted=breakdown.weights,
        weights_measured=weights_measured,
        free_predicted=free_predicted,
        free_measured=free_measured,
    )
    needed = breakdown.reserve + breakdown.arena
    # On a CPU, KV blocks cost memory only once they are written.
    if memory.device != "cpu":
        needed += breakdown.kv
    if needed > free_measured:
        raise ModelError(
            f"After loading, rank {rank} needs {format_bytes(needed)} beside its weights, but "
            f"{format_bytes(free_measured)} is free where {format_bytes(free_predicted)} was "
            f"predicted. The weights took {format_bytes(weights_measured)} against "
            f"{format_bytes(breakdown.weights)}. If another process has taken the memory, stop it, "
            "or start again to plan with what is left."
        )
