"""Works out from how many rows on a routed return moves much less than the sums would."""

from bisect import bisect_left

from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.collectives.routed_return import ReturnShape, fits_hashes
from lockstep.model.loading.dry_run import ModelSizes
from lockstep.ranks.preflight.inputs import PlanInputs
from lockstep.ranks.preflight.units import FLOAT64_BYTES, MIB

# It takes some dozens of small operations in each layer, which cost about as much as these bytes.
OVERHEAD_BYTES = {"cpu": 2 * MIB, "cuda": 64 * MIB}
# Its bytes count at least this many times, since it also makes more passes over them.
MIN_PENALTY = 2
# A ring takes only one rank's bytes out of a host at each step, and an all-to-all those of all.
RANKS_PER_HOST = 8


def routed_bytes(model: ModelSizes, groups: AttentionGroups, rows: int) -> int:
    """Return the size of what a rank sends in one layer's routed return, its own part included."""
    world_size, footprint = groups.num_groups * groups.size, model.footprint
    row_bytes = footprint.expert_width * model.itemsize
    shape = ReturnShape.of(rows, footprint.top_k, model.num_placed_experts, world_size, row_bytes)
    return world_size * shape.slots * row_bytes


def min_routed_rows(inputs: PlanInputs, token_budget: int) -> int | None:
    """Return the value for `SchedulerConfig.min_routed_rows`."""
    model, groups, options = inputs.model, inputs.groups, inputs.options
    width = model.footprint.expert_width
    if groups.num_groups == 1 or not fits_hashes(width * model.itemsize):
        return None
    if options.expert_return != "auto":
        return 1 if options.expert_return == "routed" else None
    if any(drill.kind == "sum" for drill in options.drill):
        return None

    penalty = max(RANKS_PER_HOST * (1 - RANKS_PER_HOST / inputs.world_size), MIN_PENALTY)

    def pays(rows: int) -> bool:
        # In groups of several ranks the sums are an all-reduce, which goes round the ring twice.
        sums = min(groups.size, 2) * groups.num_groups * rows * width * FLOAT64_BYTES
        overhead = OVERHEAD_BYTES[inputs.memories[0].device]
        return penalty * routed_bytes(model, groups, rows) + overhead < sums

    first = bisect_left(range(1, token_budget + 1), True, key=pays) + 1
    return first if first <= token_budget else None
