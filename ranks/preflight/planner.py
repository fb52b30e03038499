"""Chooses the batch size, the context length, the ring's depth and the size of the KV cache.

Every rank plans from the same inputs, and so reaches the same plan. The tightest rank decides.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace

from lockstep.ranks.preflight.breakdown import MemoryBreakdown, breakdown_of
from lockstep.ranks.preflight.inputs import PlanInputs
from lockstep.ranks.preflight.pool_sizes import PoolSizes
from lockstep.ranks.preflight.rollback_ring import RollbackRing, requested_depth

# The largest batch size that `--max-batch-size auto` tries.
MAX_AUTO_BATCH_SIZE = 128
# A context that is worth having. The ring leaves each sequence KV cache for this many tokens.
USEFUL_SEQ_LEN = 4096
# The shortest context that can serve a request: one token of prompt, and one of output.
MIN_SEQ_LEN = 2


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes of all pools, and whether they fit.

    A plan that does not fit has the sizes that it would need to serve one sequence.
    """

    fits: bool
    sizes: PoolSizes
    ring: RollbackRing

    @property
    def tightest_rank(self) -> int:
        """The rank with the least memory to spare."""
        ranks = self.sizes.inputs.tightest_ranks
        return min(ranks, key=lambda rank: _left_for_kv(self.sizes, rank))

    def breakdown(self, rank: int) -> MemoryBreakdown:
        return breakdown_of(self.sizes, rank)

    @property
    def max_concurrency(self) -> int:
        """How many sequences of full length can run at once, in all attention groups."""
        if not self.fits:
            return 0
        sizes = self.sizes
        in_a_group = min(sizes.batch_size, sizes.num_blocks // sizes.blocks_per_sequence)
        return sizes.inputs.num_groups * in_a_group


def make_plan(inputs: PlanInputs) -> MemoryPlan:
    """Plan every rank's memory. The caller must check whether the plan `fits`."""
    batch_size = inputs.options.max_batch_size
    if batch_size == "auto":
        return _plan_with_best_batch_size(inputs)
    return _plan(inputs, batch_size, inputs.options.max_seq_len)


def _plan_with_best_batch_size(inputs: PlanInputs) -> MemoryPlan:
    """Find the smallest batch size that runs the most sequences of full length at once."""
    single = _plan(inputs, 1, inputs.options.max_seq_len)
    if not single.fits:
        return single
    larger = [
        _plan(inputs, batch_size, single.sizes.max_seq_len)
        for batch_size in range(2, MAX_AUTO_BATCH_SIZE + 1)
    ]
    # Among equals `max` returns the first, which is the smallest.
    return max([single, *larger], key=lambda plan: plan.max_concurrency)


def _plan(inputs: PlanInputs, batch_size: int, max_seq_len: int | None) -> MemoryPlan:
    """Plan for one batch size. Without a `max_seq_len`, the model's is lowered to what fits."""
    sizes = PoolSizes(inputs, batch_size, max_seq_len or _default_seq_len(inputs, batch_size))
    ring = _fit_ring(sizes, seq_len_is_fixed=max_seq_len is not None)
    sizes = replace(sizes, ring_depth=ring.depth)
    if max_seq_len is None and not _fits(sizes):
        sizes = replace(sizes, max_seq_len=_longest_seq_len_that_fits(sizes))
    return MemoryPlan(_fits(sizes), replace(sizes, num_blocks=_num_blocks(sizes)), ring)


def _default_seq_len(inputs: PlanInputs, batch_size: int) -> int:
    """Return the model's context, or less if the largest KV cache allowed cannot hold it."""
    max_context = inputs.model.max_context
    kv_tokens = inputs.max_blocks(batch_size, max_context) * inputs.block_size
    return max(min(max_context, kv_tokens), MIN_SEQ_LEN)


def _longest_seq_len_that_fits(sizes: PoolSizes) -> int:
    """Search below `sizes.max_seq_len`. If nothing fits, return a length for the refusal to use."""
    lengths = range(MIN_SEQ_LEN, sizes.max_seq_len)
    num_fitting = bisect_left(
        lengths, True, key=lambda length: not _fits(replace(sizes, max_seq_len=length))
    )
    if not num_fitting:
        return min(USEFUL_SEQ_LEN, sizes.max_seq_len)
    return lengths[num_fitting - 1]


def _fit_ring(sizes: PoolSizes, seq_len_is_fixed: bool) -> RollbackRing:
    """Work out how much memory the ring may take. `sizes` has no ring yet."""
    inputs = sizes.inputs
    useful_blocks = sizes.batch_size * inputs.blocks_for(min(USEFUL_SEQ_LEN, sizes.max_seq_len))
    floor_blocks = min(useful_blocks, sizes.max_blocks)
    if seq_len_is_fixed or inputs.options.kv_cache_memory_bytes:
        # The plan would be refused with fewer blocks, so the ring must leave these too.
        floor_blocks = max(floor_blocks, _min_blocks(sizes))
    return RollbackRing(
        requested=requested_depth(inputs),
        pinned=inputs.recurrent and inputs.options.ssm_decode_ring_slots is not None,
        batch_size=sizes.batch_size,
        state_bytes=inputs.state_bytes,
        headroom=min(_left_for_kv(sizes, rank) for rank in inputs.tightest_ranks),
        kv_floor=floor_blocks * inputs.block_bytes,
    )


def _num_blocks(sizes: PoolSizes) -> int:
    """Give the KV cache what the other terms leave of the budget. `sizes` has no blocks yet."""
    inputs = sizes.inputs
    if not inputs.block_bytes:
        return sizes.max_blocks
    spare_bytes = min(
        inputs.budget(rank) - breakdown_of(sizes, rank).total for rank in inputs.tightest_ranks
    )
    affordable = spare_bytes // inputs.block_bytes
    return max(min(affordable, sizes.max_blocks), _min_blocks(sizes))


def _min_blocks(sizes: PoolSizes) -> int:
    """Return the blocks for one full sequence, or all that `--kv-cache-memory-bytes` demands."""
    if sizes.inputs.options.kv_cache_memory_bytes:
        return max(sizes.blocks_per_sequence, sizes.max_blocks)
    return sizes.blocks_per_sequence


def _left_for_kv(sizes: PoolSizes, rank: int) -> int:
    """Return the bytes that all the other terms leave on the rank, which may be negative."""
    breakdown = breakdown_of(sizes, rank)
    return sizes.inputs.budget(rank) - (breakdown.total - breakdown.kv)


def _fits(sizes: PoolSizes) -> bool:
    """Whether every rank holds all the other terms and the smallest KV cache that will do."""
    inputs = sizes.inputs
    if sizes.max_blocks < sizes.blocks_per_sequence:
        return False
    kv_bytes = _min_blocks(sizes) * inputs.block_bytes
    return all(_left_for_kv(sizes, rank) >= kv_bytes for rank in inputs.tightest_ranks)
