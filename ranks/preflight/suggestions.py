"""Finds flags that would make a refused plan fit. Each suggestion is planned before it is made."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from lockstep.collectives.attention_groups import divisors
from lockstep.ranks.preflight.inputs import PlanInputs
from lockstep.ranks.preflight.planner import USEFUL_SEQ_LEN, MemoryPlan, make_plan

# Free memory moves a little between two starts, so a suggestion must fit in this share of it.
FREE_MEMORY_SHARE = 0.99
MAX_RANKS = 64
# No suggestion lowers the context, the KV cache or a step's prompt tokens below this.
MIN_TOKENS = 128
UTILIZATIONS = (0.9, 0.95)

# New values, by the name of a field of `Options`, or by "ranks".
Changes = dict[str, object]
# The values to try for each of those names, from the smallest change to the greatest.
Candidates = dict[str, Sequence[object]]


def suggest_changes(plan: MemoryPlan) -> list[Changes]:
    """List each flag that is enough by itself.

    If no flag is, or only `--ranks`, the list ends with a set of flags that is enough together.
    """
    inputs, candidates = plan.sizes.inputs, _candidates(plan)
    suggestions: list[Changes] = []
    for name, values in candidates.items():
        value = _first_that_fits(inputs, {}, name, values)
        if value is not None:
            suggestions.append({name: value})
    if regrouped := next((each for each in _more_groups(plan) if _fits(inputs, each)), None):
        suggestions.append(regrouped)
    if any("ranks" not in changes for changes in suggestions):
        return suggestions
    if combination := _combination(inputs, candidates, may_add_ranks=not suggestions):
        suggestions.append(combination)
    return suggestions


def more_cache(plan: MemoryPlan) -> tuple[Changes, MemoryPlan] | None:
    """If a plan's cache cannot hold its whole batch, find the groups that would hold the most."""
    sizes = plan.sizes
    if not plan.fits or plan.max_concurrency == sizes.total_slots:
        return None
    same_context: Changes = {"max_seq_len": sizes.max_seq_len}
    tried = [
        (each, make_plan(_apply(sizes.inputs, each | same_context))) for each in _more_groups(plan)
    ]
    better = (pair for pair in tried if pair[1].max_concurrency > plan.max_concurrency)
    return max(better, key=lambda pair: pair[1].max_concurrency, default=None)


def _more_groups(plan: MemoryPlan) -> list[Changes]:
    """List the ways to share the same batch between more attention groups, the fewest first."""
    inputs, slots = plan.sizes.inputs, plan.sizes.total_slots
    replicas = inputs.options.attention_replicas or 1
    return [
        {"data_parallel_size": groups, "max_batch_size": -(-slots // groups)}
        for groups in divisors(inputs.world_size // replicas)
        if groups > inputs.num_groups
    ]


def as_flags(changes: Changes) -> str:
    """Write the changes as they would stand on a command line."""
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changes.items())


def _candidates(plan: MemoryPlan) -> Candidates:
    """List the flags that could help. Those that cost the user least come first."""
    sizes, inputs, options = plan.sizes, plan.sizes.inputs, plan.sizes.inputs.options
    seq_len = _wanted_seq_len(inputs)
    candidates: Candidates = {}
    if inputs.recurrent:
        if sizes.state_layout.rollback_states:
            candidates["ssm_rollback_mode"] = ["replay"]
        if plan.ring.pinned:
            candidates["ssm_decode_ring_slots"] = _lower_values(sizes.ring_depth, 0)
        candidates["ssm_cache_slots"] = _lower_values(sizes.state_layout.snapshots, 0)
    prefill_budget = replace(sizes, max_seq_len=seq_len).prefill_budget
    candidates["max_prefill_tokens"] = _lower_values(prefill_budget, MIN_TOKENS)
    candidates["gpu_memory_utilization"] = [
        share for share in UTILIZATIONS if share > options.gpu_memory_utilization
    ]
    if options.kv_cache_memory_bytes and inputs.block_bytes:
        # The KV cache may have been too small for one sequence, as well as too large for memory.
        one_sequence = inputs.blocks_for(seq_len) * inputs.block_bytes
        smallest = inputs.blocks_for(min(MIN_TOKENS, seq_len)) * inputs.block_bytes
        lower = _lower_values(options.kv_cache_memory_bytes, smallest)
        candidates["kv_cache_memory_bytes"] = [one_sequence, *lower]
    candidates["max_batch_size"] = _lower_values(sizes.batch_size, 1)
    candidates["max_seq_len"] = _lower_values(seq_len, MIN_TOKENS)
    # More ranks on a CPU would only divide the same memory.
    if not inputs.on_cpu:
        max_ranks = min(MAX_RANKS, inputs.model.num_experts)
        step = inputs.rank_step
        candidates["ranks"] = range(inputs.world_size + step, max_ranks + 1, step)
    return {name: values for name, values in candidates.items() if values}


def _lower_values(value: int, minimum: int) -> list[int]:
    """List the powers of two between `value` and `minimum`, downwards, and then `minimum`."""
    if value <= minimum:
        return []
    powers = (1 << exponent for exponent in reversed(range(value.bit_length())))
    return [*(power for power in powers if minimum < power < value), minimum]


def _combination(inputs: PlanInputs, candidates: Candidates, may_add_ranks: bool) -> Changes | None:
    """Push every flag to its extreme. If that fits, undo as much of it as possible."""
    changes: Changes = {name: values[-1] for name, values in candidates.items() if name != "ranks"}
    if may_add_ranks and "ranks" in candidates and not _fits(inputs, changes):
        changes["ranks"] = candidates["ranks"][-1]
    if not _fits(inputs, changes):
        return None
    # The flags that cost the user most are undone first.
    for name in reversed(list(changes)):
        others = {other: value for other, value in changes.items() if other != name}
        if _fits(inputs, others):
            changes = others
        else:
            changes[name] = _first_that_fits(inputs, others, name, candidates[name])
    return changes


def _first_that_fits(
    inputs: PlanInputs, others: Changes, name: str, values: Sequence[object]
) -> object | None:
    def fits(value: object) -> bool:
        return _fits(inputs, others | {name: value})

    if name == "ranks":  # Each number takes a dry run, and more ranks fit no worse.
        values = values[bisect_left(values, True, key=fits) :]
    return next(filter(fits, values), None)


def _fits(inputs: PlanInputs, changes: Changes) -> bool:
    """Whether the changed plan fits with memory to spare, and with a context worth having."""
    inputs = _apply(inputs, changes)
    memories = tuple(
        msgspec.structs.replace(memory, free=int(memory.free * FREE_MEMORY_SHARE))
        for memory in inputs.memories
    )
    plan = make_plan(PlanInputs(inputs.sizer, inputs.least_options, memories))
    return plan.fits and plan.sizes.max_seq_len >= _wanted_seq_len(inputs)


def _apply(inputs: PlanInputs, changes: Changes) -> PlanInputs:
    """Make the changes. With more ranks, each is assumed to have the least memory of any now."""
    fields, memories = dict(changes), inputs.memories
    if isinstance(ranks := fields.pop("ranks", None), int):
        smallest = min(memories, key=lambda memory: (memory.total, memory.free))
        memories = (smallest,) * ranks
    return PlanInputs(inputs.sizer, msgspec.structs.replace(inputs.options, **fields), memories)


def _wanted_seq_len(inputs: PlanInputs) -> int:
    """Return the context that a suggestion must leave: `--max-seq-len`, or else a useful one."""
    return inputs.options.max_seq_len or min(USEFUL_SEQ_LEN, inputs.model.max_context)
