"""A plan in words: for the log, for a refusal, and for `lockstep plan`."""

from ranks.preflight.planner import MemoryPlan
from ranks.preflight.rollback_ring import PIN
from ranks.preflight.runtime_overhead import runtime_parts
from ranks.preflight.suggestions import flags, suggestions
from ranks.preflight.units import format_bytes

BAR = 40


def notes(plan: MemoryPlan) -> list[str]:
    case = plan.sizes.inputs
    uncached = case.recurrent and not case.options.enable_prefix_caching
    found = [plan.ring.decision, *["no prefix snapshots, since prefix caching is off"] * uncached]
    if count := case.model.vision_tensors:
        found.append(f"skipping the vision tower's {count} tensors: only text is served")
    return found


def warnings(plan: MemoryPlan) -> list[str]:
    sizes, case = plan.sizes, plan.sizes.inputs
    found = [plan.ring.warning] if plan.ring.warning else []
    unprotected = case.recurrent and case.method == "mtp" and not plan.ring.pinned
    if case.options.content_loop_watchdog and unprotected:
        found.append(
            "with MTP there is no decode ring, so the watchdog can end a loop but not undo it; "
            f"use {PIN} 8 or --speculative lookup"
        )
    limit = case.model.max_context
    if plan.fits and not case.options.max_seq_len and sizes.length < limit:
        capped = sizes.blocks == case.most_blocks(sizes.batch, limit)
        cure = "--kv-cache-memory-bytes raises it" if capped else "memory holds no more"
        found.append(f"the context is {sizes.length} tokens, short of the model's {limit}; {cure}")
    return found


def shortfall(plan: MemoryPlan) -> str:
    sizes, case, rank = plan.sizes, plan.sizes.inputs, plan.tightest
    terms, free = plan.breakdown(rank), format_bytes(case.memories[rank].free)
    if case.most_blocks(sizes.batch, sizes.length) < sizes.blocks:
        return (
            f"One sequence of {sizes.length} tokens needs {terms.kv} bytes of KV cache, but "
            f"--kv-cache-memory-bytes is {case.options.kv_cache_memory_bytes}."
        )
    if not case.model.weights_known:
        needed = format_bytes(terms.reserve + terms.arena)
        return f"Rank {rank} needs {needed} before any weight, but {free} is free."
    return (
        f"Rank {rank} needs {format_bytes(terms.total)} for a context of {sizes.length} tokens, but "
        f"its budget is {format_bytes(case.budget(rank))}, of {free} free."
    )


def cures(plan: MemoryPlan) -> list[str]:
    found = [f"  {flags(changes)}" for changes in suggestions(plan)]
    return ["Each of these lines would fit:", *found] if found else ["No flags would make it fit."]


def refusal(plan: MemoryPlan) -> str:
    terms = plan.breakdown(plan.tightest)._asdict()
    listed = ", ".join(f"{name} {format_bytes(size)}" for name, size in terms.items())
    # The flags are not last, where the log's own fields would run on from them.
    return "\n".join([shortfall(plan), *cures(plan), f"terms: {listed}", plan.ring.decision])


def table(plan: MemoryPlan) -> list[str]:
    """The tightest rank's terms, with bars that the budget would fill."""
    case, rank = plan.sizes.inputs, plan.tightest
    terms, budget = plan.breakdown(rank), case.budget(rank)
    scale = max(budget, terms.total)

    def line(name: str, size: int, bar: bool = True) -> str:
        cells = -(-BAR * size // scale) * bar
        return f"{name:<18}{format_bytes(size):>12}  {'#' * cells}".rstrip()

    lines = []
    for name, size in terms._asdict().items():
        lines.append(line(name, size))
        parts = runtime_parts(plan.sizes, rank) if name == "runtime" else {}
        lines += [line(f"  {part}", share, bar=False) for part, share in parts.items()]
    return [*lines, line("total", terms.total), line("budget", budget)]


def record(plan: MemoryPlan) -> dict[str, object]:
    sizes, case, rank = plan.sizes, plan.sizes.inputs, plan.tightest
    return {
        "fits": plan.fits,
        "terms": plan.breakdown(rank)._asdict(),
        "ring_slots": sizes.ring,
        "max_batch_size": sizes.batch,
        "max_seq_len": sizes.length,
        "kv_tokens": sizes.blocks * case.block_size,
        "sequence_bytes": sizes.sequence_bytes,
        "runtime_parts": runtime_parts(sizes, rank),
        "rank": rank,
        "budget": case.budget(rank),
        "free": case.memories[rank].free,
        "warnings": warnings(plan),
        "suggestions": [] if plan.fits else list(map(flags, suggestions(plan))),
    }
