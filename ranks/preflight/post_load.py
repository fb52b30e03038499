"""The check after loading, before any pool is allocated."""

import structlog

from model.errors import ModelError
from ranks.preflight.available import AvailableMemory
from ranks.preflight.planner import MemoryPlan
from ranks.preflight.units import format_bytes

log = structlog.get_logger()


def check_after_load(plan: MemoryPlan, rank: int, weights: int, room: AvailableMemory) -> None:
    """`weights` and `room` are as measured now."""
    terms, before = plan.breakdown(rank), plan.sizes.inputs.memories[rank]
    left = room.free - weights
    log.info(
        "memory after loading",
        weights_predicted=terms.weights,
        weights_measured=weights,
        free_predicted=before.free - terms.weights,
        free_measured=left,
    )
    # On a host, KV blocks cost memory only once they are written.
    needed = terms.reserve + terms.arena + (0 if room.device == "cpu" else terms.kv)
    if needed > left:
        raise ModelError(
            f"After loading, rank {rank} needs {format_bytes(needed)} beside its weights, but "
            f"{format_bytes(left)} is free where {format_bytes(before.free - terms.weights)} was predicted. "
            f"The weights took {format_bytes(weights)} against {format_bytes(terms.weights)}. If another "
            "process has taken the memory, stop it, or start again to plan with what is left."
        )
