"""What grouped-query attention does before it attends: norms, RoPE, and the write to the cache."""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.kv_cache import FIRST_VALUE, salt, store_cached
from lockstep.model.kernels.gpu.triton.twice import twice
from lockstep.model.kernels.reference import ops

TILE_HEADS = tl.constexpr(16)
MAX_CACHED_VALUE = tl.constexpr(ops.MAX_CACHED_VALUE)


@triton.jit
def _prepare_heads(
    source: tl.tensor,
    value: tl.tensor,
    d: tl.tensor,
    mask: tl.tensor,
    is_query: tl.tensor,
    rotary: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    eps: float,
    key_scale: float,
    value_scale: float,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return each head's query or key, and its value, ready to be stored."""
    is_rotated = d < ROTARY_DIM
    partner = tl.where(
        d < ROTARY_DIM // 2, d + ROTARY_DIM // 2, tl.where(is_rotated, d - ROTARY_DIM // 2, d)
    )
    x, x_partner = tl.load(source + d, mask, 0.0), tl.load(source + partner, mask, 0.0)
    if q_norm is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
        norm_weight = tl.where(
            is_query, tl.load(q_norm + d, d < HEAD_DIM, 0.0), tl.load(k_norm + d, d < HEAD_DIM, 0.0)
        )
        partner_weight = tl.where(
            is_query,
            tl.load(q_norm + partner, d < HEAD_DIM, 0.0),
            tl.load(k_norm + partner, d < HEAD_DIM, 0.0),
        )
        x, x_partner = x * factor * norm_weight, x_partner * factor * partner_weight
    if ROTARY_DIM:
        cos_sin = rotary + d % (ROTARY_DIM // 2)
        cos = tl.load(cos_sin, is_rotated, 1.0)
        sin = tl.load(cos_sin + ROTARY_DIM // 2, is_rotated, 0.0)
        x = x * cos + x_partner * tl.where(d < ROTARY_DIM // 2, -sin, sin)
    is_finite = tl.abs(value) < MAX_CACHED_VALUE
    key = tl.div_rn(tl.where(is_finite, x, float("nan")), key_scale)
    return tl.where(is_query, x, key), tl.where(is_finite, tl.div_rn(value, value_scale), 0.0)


@triton.jit
def store_kv(
    alarms: tl.tensor,
    words: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sums: tl.tensor,
    qkv: tl.tensor,
    rotary: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    eps: float,
    key_scale: float,
    value_scale: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
) -> None:
    """Normalise and rotate queries and keys. Write queries to `q`, and the rest to the cache.

    Grid: (rows, tiles of heads), over the query heads and then the KV heads.
    """
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    if position < 0:
        return
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    d = tl.arange(0, DIM_PADDED)[None, :]
    mask = (head < HEADS + KV_HEADS) & (d < HEAD_DIM)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    is_key = mask & (head >= HEADS)
    value = tl.load(source + KV_HEADS * HEAD_DIM + d, is_key, 0.0)
    x, value = twice(alarms, words, row, (value, value), _prepare_heads, (
        source, value, d, mask, head < HEADS, rotary + position.to(tl.int64) * ROTARY_DIM, q_norm,
        k_norm, eps, key_scale, value_scale, HEAD_DIM, ROTARY_DIM,
    ))  # fmt: skip
    tl.store(q + (row * HEADS + head) * HEAD_DIM + d, x, mask & (head < HEADS))
    slot = tl.load(slot_mapping + row).to(tl.int64)
    entry = (slot // BLOCK_SIZE * KV_HEADS + head - HEADS) * BLOCK_SIZE + slot % BLOCK_SIZE
    total = store_cached(keys + entry * HEAD_DIM + d, x, d, is_key)
    total += store_cached(values + entry * HEAD_DIM + d, value, d + FIRST_VALUE, is_key)
    if sums is not None:
        is_cached = (head >= HEADS) & (head < HEADS + KV_HEADS)
        tl.store(sums + entry, total[:, None] + salt(position), is_cached)
