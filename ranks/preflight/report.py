"""Puts a plan into words and JSON: for the log, for a refusal, and for `lockstep plan`."""

from lockstep.ranks.preflight.planner import MemoryPlan
from lockstep.ranks.preflight.rollback_ring import DEPTH_FLAG
from lockstep.ranks.preflight.runtime_overhead import runtime_parts
from lockstep.ranks.preflight.suggestions import as_flags, suggest_changes
from lockstep.ranks.preflight.units import format_bytes

# The characters in the table's longest bar.
BAR_WIDTH = 40


def notes(plan: MemoryPlan) -> list[str]:
    """List the decisions that every start-up logs."""
    inputs = plan.sizes.inputs
    lines = [plan.ring.decision]
    if inputs.recurrent and not inputs.options.enable_prefix_caching:
        lines.append("no prefix snapshots, since prefix caching is off")
    if (groups := inputs.num_groups) > 1:
        lines.append(
            f"{groups} attention groups of {inputs.world_size // groups} rank(s), each with its "
            f"own KV cache and a batch of {plan.sizes.batch_size}"
        )
    if (layout := inputs.groups).size > 1:
        lines.append(
            f"attention has {layout.replicas} replica(s) in a group, each split over "
            f"{layout.tp_size} rank(s)"
        )
    if inputs.sizer.stored and (count := inputs.sizer.stored.vision_tensors):
        lines.append(f"skipping the vision tower's {count} tensors: only text is served")
    return lines


def warnings(plan: MemoryPlan) -> list[str]:
    """List the ways in which the plan gives less than the user would expect."""
    sizes, inputs, options = plan.sizes, plan.sizes.inputs, plan.sizes.inputs.options
    lines = [plan.ring.warning] if plan.ring.warning else []
    no_ring_with_mtp = (
        inputs.recurrent and inputs.speculative_method == "mtp" and not plan.ring.pinned
    )
    if options.content_loop_watchdog and no_ring_with_mtp:
        lines.append(
            "with MTP there is no decode ring, so the watchdog can end a loop but not undo it; "
            f"use {DEPTH_FLAG} 8 or --speculative lookup"
        )
    if inputs.world_size > inputs.groups.replicas == 1 and inputs.model.back_end == "torch":
        lines.append(
            "attention has one replica, and with the kernels of torch nothing checks its KV cache, "
            "its recurrent state or its results; two replicas in each group would"
        )
    max_context = inputs.model.max_context
    if plan.fits and not options.max_seq_len and sizes.max_seq_len < max_context:
        kv_is_capped = sizes.num_blocks == inputs.max_blocks(sizes.batch_size, max_context)
        hint = "--kv-cache-memory-bytes raises it" if kv_is_capped else "memory holds no more"
        lines.append(
            f"the context is {sizes.max_seq_len} tokens, short of the model's {max_context}; {hint}"
        )
    return lines


def shortfall(plan: MemoryPlan) -> str:
    """Say what a refused plan needs, and what there is."""
    sizes, inputs, rank = plan.sizes, plan.sizes.inputs, plan.tightest_rank
    breakdown = plan.breakdown(rank)
    free = format_bytes(inputs.memories[rank].free)
    if sizes.max_blocks < sizes.num_blocks:
        return (
            f"One sequence of {sizes.max_seq_len} tokens needs {breakdown.kv} bytes of KV cache, "
            f"but --kv-cache-memory-bytes is {inputs.options.kv_cache_memory_bytes}."
        )
    return (
        f"Rank {rank} needs {format_bytes(breakdown.total)} for a context of {sizes.max_seq_len} "
        f"tokens, but its budget is {format_bytes(inputs.budget(rank))}, of {free} free."
    )


def suggestion_lines(plan: MemoryPlan) -> list[str]:
    """List the flags that would make a refused plan fit, under a heading."""
    lines = [f"  {as_flags(changes)}" for changes in suggest_changes(plan)]
    return ["Each of these lines would fit:", *lines] if lines else ["No flags would make it fit."]


def refusal(plan: MemoryPlan) -> str:
    """Write the error with which start-up refuses a plan."""
    terms = plan.breakdown(plan.tightest_rank)._asdict()
    listed = ", ".join(f"{name} {format_bytes(size)}" for name, size in terms.items())
    # The suggestions must not come last, or the log's own fields would look like more flags.
    lines = [shortfall(plan), *suggestion_lines(plan), f"terms: {listed}", plan.ring.decision]
    return "\n".join(lines)


def table(plan: MemoryPlan) -> list[str]:
    """Draw the tightest rank's breakdown as a bar chart, with the budget for comparison."""
    rank = plan.tightest_rank
    breakdown, budget = plan.breakdown(rank), plan.sizes.inputs.budget(rank)
    full_scale = max(budget, breakdown.total)

    def line(name: str, size: int, with_bar: bool = True) -> str:
        # The bar is rounded up, so that only an empty term has none.
        bar = "#" * -(-BAR_WIDTH * size // full_scale) if with_bar else ""
        return f"{name:<18}{format_bytes(size):>12}  {bar}".rstrip()

    lines = []
    for name, size in breakdown._asdict().items():
        lines.append(line(name, size))
        if name == "runtime":
            for part, part_size in runtime_parts(plan.sizes, rank).items():
                lines.append(line(f"  {part}", part_size, with_bar=False))
    return [*lines, line("total", breakdown.total), line("budget", budget)]


def json_fields(plan: MemoryPlan) -> dict[str, object]:
    """Return a plan's figures for `lockstep plan --json`. Bytes are the tightest rank's."""
    sizes, inputs, rank = plan.sizes, plan.sizes.inputs, plan.tightest_rank
    return {
        "fits": plan.fits,
        "terms": plan.breakdown(rank)._asdict(),
        "ring_slots": sizes.ring_depth,
        "max_batch_size": sizes.batch_size,
        "max_seq_len": sizes.max_seq_len,
        "kv_tokens": sizes.kv_tokens,
        "data_parallel_size": inputs.num_groups,
        "attention_replicas": inputs.groups.replicas,
        "sequence_bytes": sizes.sequence_bytes,
        "runtime_parts": runtime_parts(sizes, rank),
        "rank": rank,
        "budget": inputs.budget(rank),
        "free": inputs.memories[rank].free,
        "suggestions": [] if plan.fits else [as_flags(each) for each in suggest_changes(plan)],
    }
