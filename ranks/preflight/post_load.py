"""The check after loading, before any pool is allocated."""

import structlog

from model.errors import ModelError
from ranks.preflight.available import Room
from ranks.preflight.planner import Plan
from ranks.preflight.units import amount

log = structlog.get_logger()


def audit(plan: Plan, rank: int, weights: int, room: Room) -> None:
    """`weights` and `room` are as measured now."""
    terms, before = plan.terms(rank), plan.sizes.case.rooms[rank]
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
            f"After loading, rank {rank} needs {amount(needed)} beside its weights, but "
            f"{amount(left)} is free where {amount(before.free - terms.weights)} was predicted. "
            f"The weights took {amount(weights)} against {amount(terms.weights)}. If another "
            "process has taken the memory, stop it, or start again to plan with what is left."
        )
