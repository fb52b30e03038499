"""Flags that would make a refused plan fit. Each suggestion is planned before it is made."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from ranks.preflight.inputs import PlanInputs
from ranks.preflight.planner import FLOOR_TOKENS, MemoryPlan, make_plan

# Free memory moves a little between two starts.
MARGIN = 0.99
MAX_RANKS = 64
LEAST_TOKENS = 128

Changes = dict[str, object]  # By the option's field.


def suggestions(plan: MemoryPlan) -> list[Changes]:
    """Each flag that is enough by itself, or else one set of them that is enough together."""
    case, levers = plan.sizes.inputs, _levers(plan)
    alone = [
        {name: value}
        for name, values in levers.items()
        for value in _gentlest(case, {}, name, values)
    ]
    if any("ranks" not in changes for changes in alone):
        return alone
    changes: Changes = {name: values[-1] for name, values in levers.items() if name != "ranks"}
    if not alone and "ranks" in levers and not _fits(case, changes):
        changes["ranks"] = levers["ranks"][-1]
    if not _fits(case, changes):
        return alone
    for name in reversed(list(changes)):  # Give back as much as possible, the dearest first.
        rest = {other: value for other, value in changes.items() if other != name}
        if _fits(case, rest):
            changes = rest
        else:
            changes[name] = _gentlest(case, rest, name, levers[name])[0]
    return [*alone, changes]


def flags(changes: Changes) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changes.items())


def changed(case: PlanInputs, changes: Changes) -> PlanInputs:
    """More ranks are taken to have the memory of the tightest one there is."""
    fields, rooms = dict(changes), case.memories
    if isinstance(ranks := fields.pop("ranks", None), int):
        rooms = (min(rooms, key=lambda room: (room.total, room.free)),) * ranks
    return PlanInputs(case.model, msgspec.structs.replace(case.options, **fields), rooms)


def _levers(plan: MemoryPlan) -> dict[str, Sequence[object]]:
    """The values to try, from the gentlest. The cheapest flags come first."""
    sizes, case = plan.sizes, plan.sizes.inputs
    options, states, kv = case.options, sizes.states, case.options.kv_cache_memory_bytes
    longest = options.max_seq_len or min(FLOOR_TOKENS, case.model.max_context)
    one_sequence = case.blocks_for(longest) * case.block_bytes
    least_kv = case.blocks_for(min(LEAST_TOKENS, longest)) * case.block_bytes
    prefill = replace(sizes, length=longest).prefill
    most_ranks = 0 if case.on_cpu else min(MAX_RANKS, case.model.num_experts)
    levers: dict[str, Sequence[object]] = {
        "ssm_rollback_mode": ["replay"] * bool(case.recurrent and states.rollback_states),
        "ssm_decode_ring_slots": _halves(sizes.ring, 0) * plan.ring.pinned,
        "ssm_cache_slots": _halves(states.snapshots, 0) * case.recurrent,
        "max_prefill_tokens": _halves(prefill, LEAST_TOKENS),
        "gpu_memory_utilization": [u for u in (0.9, 0.95) if u > options.gpu_memory_utilization],
        "kv_cache_memory_bytes": [one_sequence, *_halves(kv, least_kv)] if kv and least_kv else [],
        "max_batch_size": _halves(sizes.batch, 1),
        "max_seq_len": _halves(longest, LEAST_TOKENS),
        "ranks": range(case.world_size + 1, most_ranks + 1),
    }
    return {name: values for name, values in levers.items() if values}


def _halves(value: int, least: int) -> list[int]:
    """The powers of two below `value`, down to `least`."""
    powers = (1 << power for power in reversed(range(value.bit_length())))
    return [*(power for power in powers if least < power < value), least] * (least < value)


def _gentlest(case: PlanInputs, rest: Changes, name: str, values: Sequence[object]) -> list[object]:
    return next(([value] for value in values if _fits(case, rest | {name: value})), [])


def _fits(case: PlanInputs, changes: Changes) -> bool:
    """With a context that is worth having, unless the flags themselves shorten it."""
    case = changed(case, changes)
    options = case.options
    if options.max_batch_size == "auto":  # It fits whenever one sequence does.
        options = msgspec.structs.replace(options, max_batch_size=1)
    rooms = [msgspec.structs.replace(room, free=int(room.free * MARGIN)) for room in case.memories]
    plan = make_plan(PlanInputs(case.model, options, tuple(rooms)))
    worthwhile = options.max_seq_len or min(FLOOR_TOKENS, case.model.max_context)
    return plan.fits and plan.sizes.length >= worthwhile
