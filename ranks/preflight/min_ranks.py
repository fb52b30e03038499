"""Finds the least number of ranks on which a model fits, given the memory of each."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache

import msgspec

from lockstep.collectives.attention_groups import ranks_left_out_with
from lockstep.ranks.preflight import report
from lockstep.ranks.preflight.inputs import PlanInputs
from lockstep.ranks.preflight.planner import MemoryPlan, make_plan
from lockstep.ranks.preflight.units import format_bytes


@dataclass(frozen=True)
class MinRanks:
    """The plan for the fewest ranks that fit or, if no number does, for the most there can be."""

    plan: MemoryPlan

    @property
    def count(self) -> int | None:
        return self.plan.sizes.inputs.world_size if self.plan.fits else None

    @property
    def sentence(self) -> str:
        sizes, inputs = self.plan.sizes, self.plan.sizes.inputs
        each = format_bytes(inputs.memories[0].total)
        if self.plan.fits:
            return (
                f"The least number of ranks of {each} that fits is {inputs.world_size}, with a "
                f"context of {sizes.max_seq_len} tokens."
            )
        return (
            f"No number of ranks of {each} fits with these options. With {inputs.world_size}, the "
            f"most that this model can use, each has {format_bytes(inputs.model.dense_bytes)} of "
            "weights beside its experts and its part of the LM head. "
            f"{report.shortfall(self.plan)}"
        )


def find_min_ranks(inputs: PlanInputs, hosts: int, max_ranks: int) -> MinRanks:
    """Search the numbers of ranks that hosts and groups share evenly, each with rank 0's memory."""
    options, step = inputs.least_options, math.lcm(hosts, inputs.rank_step)
    counts = range(step, min(inputs.model.num_experts, max_ranks) + 1, step)

    @cache
    def plan_for(count: int) -> MemoryPlan:
        return make_plan(PlanInputs(inputs.sizer, options, inputs.memories[:1] * count))

    # Each number takes a dry run. Past the first, which may need no NCCL, more fit no worse.
    if plan_for(counts[0]).fits:
        return MinRanks(plan_for(counts[0]))
    first = bisect_left(counts, True, key=lambda count: plan_for(count).fits)
    return MinRanks(plan_for(counts[min(first, len(counts) - 1)]))


def fits_without_a_rank(plan: MemoryPlan, one_host: bool) -> bool:
    """Whether the same context fits once any one rank, or its attention group, is left out."""
    inputs, replace = plan.sizes.inputs, msgspec.structs.replace
    count = inputs.world_size - len(ranks_left_out_with(0, inputs.num_groups, inputs.world_size))
    if not count or inputs.options.num_redundant_experts > inputs.model.num_experts * (count - 1):
        return False
    least = inputs.memories[min(range(inputs.world_size), key=inputs.budget)]
    if inputs.on_cpu and one_host:  # The others get its share.
        total, free = (each * inputs.world_size // count for each in (least.total, least.free))
        least = replace(least, total=total, free=free)
    groups, context = max(inputs.num_groups - 1, 1), plan.sizes.max_seq_len
    options = replace(inputs.options, data_parallel_size=groups, max_seq_len=context)
    return make_plan(PlanInputs(inputs.sizer, options, (least,) * count)).fits
