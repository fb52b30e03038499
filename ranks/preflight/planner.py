"""Chooses the sizes. Every rank plans from the same case, and the tightest rank decides."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from ranks.preflight.breakdown import MemoryBreakdown, breakdown_of
from ranks.preflight.inputs import PlanInputs
from ranks.preflight.pool_sizes import PoolSizes
from ranks.preflight.rollback_ring import RollbackRing, depth_asked

AUTO_BATCHES = range(1, 129)
FLOOR_TOKENS = 4096
SHORTEST = 2


@dataclass(frozen=True)
class MemoryPlan:
    """If it does not fit, the sizes are those that it would need to serve one sequence."""

    fits: bool
    sizes: PoolSizes
    ring: RollbackRing

    @property
    def tightest(self) -> int:
        return min(self.sizes.inputs.tightest_ranks, key=lambda rank: _left(self.sizes, rank))

    def breakdown(self, rank: int) -> MemoryBreakdown:
        return breakdown_of(self.sizes, rank)

    @property
    def full_sequences(self) -> int:
        """How many of the greatest length can run at once."""
        sizes = self.sizes
        return min(sizes.batch, sizes.blocks // sizes.inputs.blocks_for(sizes.length)) * self.fits


def make_plan(case: PlanInputs) -> MemoryPlan:
    if isinstance(batch := case.options.max_batch_size, int):
        return _plan(case, batch, case.options.max_seq_len)
    first = _plan(case, 1, case.options.max_seq_len)
    others = (_plan(case, batch, first.sizes.length) for batch in AUTO_BATCHES[1:] if first.fits)
    return max([first, *others], key=lambda plan: plan.full_sequences)  # The first among equals.


def _plan(case: PlanInputs, batch: int, length: int | None) -> MemoryPlan:
    """Without a `length`, the model's is lowered to what fits."""
    limit = case.model.max_context
    cached = case.most_blocks(batch, limit) * case.block_size
    sizes = PoolSizes(case, batch, length or max(min(limit, cached), SHORTEST))
    ring = _ring(sizes, whole=length is not None)
    sizes = replace(sizes, ring=ring.depth)
    if length is None and not _fits(sizes):
        lengths = range(SHORTEST, sizes.length)
        fitting = bisect_left(lengths, True, key=lambda n: not _fits(replace(sizes, length=n)))
        modest = min(FLOOR_TOKENS, sizes.length)  # For the refusal's figures.
        sizes = replace(sizes, length=lengths[fitting - 1] if fitting else modest)
    fits, least = _fits(sizes), _least_blocks(sizes)
    blocks = case.most_blocks(batch, sizes.length)
    if case.block_bytes:
        spare = min(
            case.budget(rank) - breakdown_of(sizes, rank).total for rank in case.tightest_ranks
        )
        blocks = max(min(blocks, spare // case.block_bytes), least)
    return MemoryPlan(fits, replace(sizes, blocks=blocks), ring)


def _ring(sizes: PoolSizes, whole: bool) -> RollbackRing:
    """If one `whole` sequence must fit, the ring may not take its KV cache either."""
    case = sizes.inputs
    floor = sizes.batch * case.blocks_for(min(FLOOR_TOKENS, sizes.length))
    floor = min(floor, case.most_blocks(sizes.batch, sizes.length))
    if whole or case.options.kv_cache_memory_bytes:
        floor = max(floor, _least_blocks(sizes))
    return RollbackRing(
        asked=depth_asked(case),
        pinned=case.recurrent and case.options.ssm_decode_ring_slots is not None,
        batch=sizes.batch,
        state_bytes=case.state_bytes,
        predicted=case.model.weights_known,
        headroom=min(_left(sizes, rank) for rank in case.tightest_ranks),
        floor=floor * case.block_bytes * case.model.weights_known,
    )


def _least_blocks(sizes: PoolSizes) -> int:
    case = sizes.inputs
    given = case.most_blocks(sizes.batch, sizes.length) if case.options.kv_cache_memory_bytes else 0
    return max(case.blocks_for(sizes.length), given)


def _left(sizes: PoolSizes, rank: int) -> int:
    """For KV cache."""
    terms = breakdown_of(sizes, rank)
    return sizes.inputs.allowance(rank) - terms.total + terms.kv


def _fits(sizes: PoolSizes) -> bool:
    case = sizes.inputs
    if case.most_blocks(sizes.batch, sizes.length) < case.blocks_for(sizes.length):
        return False
    kv = _least_blocks(sizes) * case.block_bytes * case.model.weights_known
    return all(_left(sizes, rank) >= kv for rank in case.tightest_ranks)
