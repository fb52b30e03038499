"""Greedy verification: the argmax over a shard of the LM head, and the acceptance of drafts."""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.bits import to_keys

TILE_LOGITS = tl.constexpr(4096)
# This exceeds the number of rows with logits that a sequence can have in a step.
DRAFTS_PADDED = tl.constexpr(32)


@triton.jit(do_not_specialize=["first_id"])
def local_argmax(
    out: tl.tensor, logits: tl.tensor, first_id: int, NUM_LOGITS: tl.constexpr
) -> None:
    """Write the largest key of each tile of logits. See `Kernels.local_argmax`.

    Grid: (rows, tiles of logits).
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.minimum(tl.program_id(1) * TILE_LOGITS + tl.arange(0, TILE_LOGITS), NUM_LOGITS - 1)
    values = tl.load(logits + row * NUM_LOGITS + columns)
    keys = to_keys(
        tl.where(tl.abs(values) < float("inf"), values, float("inf")), first_id + columns
    )
    tl.store(out + row * tl.num_programs(1) + tl.program_id(1), tl.max(keys, 0))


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
