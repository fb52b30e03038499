"""Expert routing: from a router's logits to expert ids and routing weights."""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.bits import INT31
from lockstep.model.kernels.gpu.triton.rowwise import softplus
from lockstep.model.kernels.gpu.triton.twice import twice


@triton.jit
def _first_argmax(values: tl.tensor, available: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Return the id of the largest available value. Ties go to the lowest id."""
    largest = tl.max(tl.where(available, values, float("-inf")))
    return tl.min(tl.where(available & (values == largest), ids, INT31))


@triton.jit
def _in_top_groups(
    biased_score: tl.tensor, mask: tl.tensor, NUM_GROUPS: tl.constexpr, TOP_K_GROUPS: tl.constexpr
) -> tl.tensor:
    """Return a mask of the top groups, which are ranked by the sum of their two best scores."""
    groups = tl.arange(0, biased_score.shape[0])
    members = tl.arange(0, biased_score.shape[1])[None, :]
    biased_score = tl.where(mask, biased_score, float("-inf"))
    top_score, top_member = tl.max(biased_score, 1, return_indices=True)
    group_score = top_score + tl.max(
        tl.where(members == top_member[:, None], float("-inf"), biased_score), 1
    )
    available = groups < NUM_GROUPS
    for _ in range(TOP_K_GROUPS):
        available &= groups != _first_argmax(group_score, available, groups)
    return ((groups < NUM_GROUPS) & ~available)[:, None]


@triton.jit
def _choose(
    logits: tl.tensor,
    bias: tl.tensor,
    hash_table: tl.tensor,
    token: tl.tensor,
    scale: float,
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_K_GROUPS: tl.constexpr,
    SQRT_SOFTPLUS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS_PADDED: tl.constexpr,
    GROUP_SIZE_PADDED: tl.constexpr,
    TOP_K_PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return one row's experts and weights. Scores are held as [groups, experts in a group]."""
    group, member = tl.arange(0, GROUPS_PADDED)[:, None], tl.arange(0, GROUP_SIZE_PADDED)[None, :]
    expert, available = group * GROUP_SIZE + member, (group < NUM_GROUPS) & (member < GROUP_SIZE)
    score = tl.load(logits + expert, available, 0.0)
    biased_score = score
    if SQRT_SOFTPLUS:
        score = tl.sqrt(softplus(score))
    elif bias is not None or hash_table is not None:
        score = tl.sigmoid(score)
    if bias is not None:
        biased_score = score + tl.load(bias + expert, available, 0.0)
    # A NaN is chosen, so that it reaches the output and fails the row.
    biased_score = tl.where(biased_score == biased_score, biased_score, float("inf"))
    if TOP_K_GROUPS < NUM_GROUPS:
        available &= _in_top_groups(biased_score, available, NUM_GROUPS, TOP_K_GROUPS)

    ks = tl.arange(0, TOP_K_PADDED)
    chosen, weights = tl.zeros((TOP_K_PADDED,), tl.int32), tl.zeros((TOP_K_PADDED,), tl.float32)
    for k in range(TOP_K):
        if hash_table is None:
            winner = _first_argmax(biased_score, available, expert)
        else:
            winner = tl.load(hash_table + tl.load(token) * TOP_K + k)
            # A damaged table must give a wrong expert, which the cross-check sees, and no crash.
            winner = tl.minimum(tl.maximum(winner, 0), NUM_GROUPS * GROUP_SIZE - 1)
        winner_score = tl.sum(tl.where(available & (expert == winner), score, 0.0))
        chosen = tl.where(ks == k, winner, chosen)
        weights = tl.where(ks == k, winner_score, weights)
        available &= expert != winner
    if bias is None and hash_table is None:
        weights = tl.where(ks < TOP_K, weights, float("-inf"))
        largest = tl.max(weights, 0)
        weights = tl.exp(weights - largest)
        if not NORMALIZE:
            weights /= tl.sum(weights, 0) + tl.sum(
                tl.where(available, tl.exp(score - largest), 0.0)
            )
    if NORMALIZE:
        weights /= tl.sum(weights, 0) + 1e-20
    return chosen, weights * scale


@triton.jit
def route(
    alarms: tl.tensor,
    words: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    hash_table: tl.tensor,
    expert_load: tl.tensor,
    expert_map: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    scale: float,
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_K_GROUPS: tl.constexpr,
    SQRT_SOFTPLUS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS_PADDED: tl.constexpr,
    GROUP_SIZE_PADDED: tl.constexpr,
    TOP_K_PADDED: tl.constexpr,
    MAP_COLUMNS: tl.constexpr,
) -> None:
    """Select a row's experts, in the way that `Routing` describes. Grid: (rows,)."""
    row = tl.program_id(0)
    ks = tl.arange(0, TOP_K_PADDED)
    chosen, weights = twice(alarms, words, row, (ks, ks.to(tl.float32)), _choose, (
        logits + row * (NUM_GROUPS * GROUP_SIZE), bias, hash_table, tokens + row, scale, NUM_GROUPS,
        GROUP_SIZE, TOP_K_GROUPS, SQRT_SOFTPLUS, TOP_K, NORMALIZE, GROUPS_PADDED, GROUP_SIZE_PADDED,
        TOP_K_PADDED,
    ))  # fmt: skip
    is_real_row = tl.load(positions + row) >= 0
    if expert_load is not None:
        ones = tl.full((TOP_K_PADDED,), 1, tl.int64) * is_real_row.to(tl.int64)
        tl.atomic_add(expert_load + chosen, ones, ks < TOP_K, sem="relaxed")
    if expert_map is not None:
        turn = tl.maximum(tl.load(tokens + row) + tl.load(positions + row), 0) % MAP_COLUMNS
        chosen = tl.load(expert_map + chosen * MAP_COLUMNS + turn, ks < TOP_K, 0)
    tl.store(ids + row * TOP_K + ks, tl.where(is_real_row, chosen, -1), ks < TOP_K)
    tl.store(routing_weights + row * TOP_K + ks, tl.where(is_real_row, weights, 0.0), ks < TOP_K)
