"""Greedy verification: the argmax over a shard of the LM head, and the acceptance of drafts."""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.arrivals import arrives_last
from lockstep.model.kernels.gpu.triton.bits import INFINITY_BITS, key_token, to_keys

TILE_LOGITS = tl.constexpr(4096)
# This exceeds the number of rows with logits that a sequence can have in a step.
DRAFTS_PADDED = tl.constexpr(32)


@triton.jit(do_not_specialize=["first_id"])
def local_argmax(
    out: tl.tensor,
    by_tile: tl.tensor,
    counters: tl.tensor,
    logits: tl.tensor,
    first_id: int,
    NUM_LOGITS: tl.constexpr,
    TILES_PADDED: tl.constexpr,
) -> None:
    """See `Kernels.local_argmax`. Grid: (rows, tiles of logits)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.minimum(tl.program_id(1) * TILE_LOGITS + tl.arange(0, TILE_LOGITS), NUM_LOGITS - 1)
    values = tl.load(logits + row * NUM_LOGITS + columns)
    keys = to_keys(
        tl.where(tl.abs(values) < float("inf"), values, float("inf")), first_id + columns
    )
    by_tile += row * tl.num_programs(1)
    tl.store(by_tile + tl.program_id(1), tl.max(keys, 0))
    if arrives_last(counters + row, tl.num_programs(1)):
        tiles = tl.minimum(tl.arange(0, TILES_PADDED), tl.num_programs(1) - 1)
        tl.store(out + row, tl.max(tl.load(by_tile + tiles, cache_modifier=".cg"), 0))


@triton.jit
def global_argmax(
    out: tl.tensor,
    keys: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    RANKS: tl.constexpr,
    RANKS_PADDED: tl.constexpr,
) -> None:
    """See `Kernels.global_argmax`. Grid: (rows,)."""
    ranks = tl.minimum(tl.arange(0, RANKS_PADDED), RANKS - 1)
    top = tl.max(tl.load(keys + ranks * tl.num_programs(0) + tl.program_id(0)), 0)
    is_valid = (top >> 32 < INFINITY_BITS) & (key_token(top) < VOCAB_SIZE)
    tl.store(out + tl.program_id(0), tl.where(is_valid, key_token(top), -1))


@triton.jit
def accept_drafts(
    accepted: tl.tensor,
    next_token: tl.tensor,
    position: tl.tensor,
    sampled_tokens: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    last_known_row: tl.tensor,
    first_logits_index: tl.tensor,
    next_prompt_token: tl.tensor,
    num_drafts: tl.tensor,
) -> None:
    """Count the drafts before the first mismatch, and write the verdict. Grid: (sequences,)."""
    sequence, draft = tl.program_id(0), tl.arange(0, DRAFTS_PADDED)
    row, first = tl.load(last_known_row + sequence), tl.load(first_logits_index + sequence)
    is_draft = draft < tl.load(num_drafts + sequence)
    matches = tl.load(sampled_tokens + first + draft, is_draft, 0) == tl.load(
        tokens + row + 1 + draft, is_draft, 1
    )
    num_accepted = tl.min(tl.where(matches, DRAFTS_PADDED, draft), 0)
    prompt_token = tl.load(next_prompt_token + sequence)
    tl.store(accepted + sequence, num_accepted)
    tl.store(
        next_token + sequence,
        tl.load(sampled_tokens + first + num_accepted, first >= 0, prompt_token),
    )
    tl.store(position + sequence, tl.load(positions + row) + 1 + num_accepted)


@triton.jit(do_not_specialize=["count"])
def patch_inputs(
    inputs: tl.tensor,
    patches: tl.tensor,
    results: tl.tensor,
    block_tables: tl.tensor,
    count: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    PATCHES: tl.constexpr,
) -> None:
    """Grid: (patches / PATCHES,). The rows of `patches` are those of `Patch`."""
    at = tl.program_id(0) * PATCHES + tl.arange(0, PATCHES)
    is_real = at < count
    result = tl.load(results + tl.load(patches + count + at, is_real, 0), is_real, 0)
    bound = tl.load(patches + 3 * count + at, is_real, 0)
    value = tl.load(patches + 2 * count + at, is_real, 0) + tl.minimum(tl.maximum(result, 0), bound)
    table = tl.load(patches + 4 * count + at, is_real, -1)
    block = tl.load(block_tables + table + value // BLOCK_SIZE, table >= 0, 0)
    value = tl.where(table >= 0, block * BLOCK_SIZE + value % BLOCK_SIZE, value)
    tl.store(inputs + tl.load(patches + at, is_real, 0), value, is_real)
