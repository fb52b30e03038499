"""Chooses the sizes. Every rank plans from the same case, and the tightest rank decides."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from ranks.preflight.breakdown import Terms, terms_of
from ranks.preflight.inputs import Case
from ranks.preflight.pool_sizes import Sizes
from ranks.preflight.rollback_ring import Ring, depth_asked

AUTO_BATCHES = range(1, 129)
FLOOR_TOKENS = 4096
SHORTEST = 2


@dataclass(frozen=True)
class Plan:
    """If it does not fit, the sizes are those that it would need to serve one sequence."""

    fits: bool
    sizes: Sizes
    ring: Ring

    @property
    def tightest(self) -> int:
        return min(self.sizes.case.contenders, key=lambda rank: _left(self.sizes, rank))

    def terms(self, rank: int) -> Terms:
        return terms_of(self.sizes, rank)

    @property
    def full_sequences(self) -> int:
        """How many of the greatest length can run at once."""
        sizes = self.sizes
        return min(sizes.batch, sizes.blocks // sizes.case.blocks_for(sizes.length)) * self.fits


def make_plan(case: Case) -> Plan:
    if isinstance(batch := case.options.max_batch_size, int):
        return _plan(case, batch, case.options.max_seq_len)
    first = _plan(case, 1, case.options.max_seq_len)
    others = (_plan(case, batch, first.sizes.length) for batch in AUTO_BATCHES[1:] if first.fits)
    return max([first, *others], key=lambda plan: plan.full_sequences)  # The first among equals.


def _plan(case: Case, batch: int, length: int | None) -> Plan:
    """Without a `length`, the model's is lowered to what fits."""
    limit = case.model.model_limit
    cached = case.most_blocks(batch, limit) * case.block_size
    sizes = Sizes(case, batch, length or max(min(limit, cached), SHORTEST))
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
        spare = min(case.budget(rank) - terms_of(sizes, rank).total for rank in case.contenders)
        blocks = max(min(blocks, spare // case.block_bytes), least)
    return Plan(fits, replace(sizes, blocks=blocks), ring)


def _ring(sizes: Sizes, whole: bool) -> Ring:
    """If one `whole` sequence must fit, the ring may not take its KV cache either."""
    case = sizes.case
    floor = sizes.batch * case.blocks_for(min(FLOOR_TOKENS, sizes.length))
    floor = min(floor, case.most_blocks(sizes.batch, sizes.length))
    if whole or case.options.kv_cache_memory_bytes:
        floor = max(floor, _least_blocks(sizes))
    return Ring(
        asked=depth_asked(case),
        pinned=case.recurrent and case.options.ssm_decode_ring_slots is not None,
        batch=sizes.batch,
        state_bytes=case.state_bytes,
        predicted=case.model.weights_known,
        headroom=min(_left(sizes, rank) for rank in case.contenders),
        floor=floor * case.block_bytes * case.model.weights_known,
    )


def _least_blocks(sizes: Sizes) -> int:
    case = sizes.case
    given = case.most_blocks(sizes.batch, sizes.length) if case.options.kv_cache_memory_bytes else 0
    return max(case.blocks_for(sizes.length), given)


def _left(sizes: Sizes, rank: int) -> int:
    """For KV cache."""
    terms = terms_of(sizes, rank)
    return sizes.case.allowance(rank) - terms.total + terms.kv


def _fits(sizes: Sizes) -> bool:
    case = sizes.case
    if case.most_blocks(sizes.batch, sizes.length) < case.blocks_for(sizes.length):
        return False
    kv = _least_blocks(sizes) * case.block_bytes * case.model.weights_known
    return all(_left(sizes, rank) >= kv for rank in case.contenders)
