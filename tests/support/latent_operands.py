"""Runs DeepSeek's operations on seeded random inputs, as operands.py does for the others."""

import random
from dataclasses import replace

import torch

from lockstep.model.kernels.kv_cache import to_cache
from lockstep.model.kernels.mla_types import Compressor, HyperConnection, PagedEntries, RoPE, Window
from lockstep.model.kernels.types import Norm
from lockstep.scheduler.config import StateLayout
from tests.support.operands import batch_of, entry, metadata_of, normal, rotary


def _rope(ops, dim, interleaved=True):
    return RoPE(ops.pack_floats(torch.tensor(rotary(dim, 1e4).frequencies)), 1.1, interleaved)


def _norm(ops, dim):
    return Norm(ops.pack_floats(normal(dim, seed=9)), 1e-5)


def norm_and_rope(ops, rows, interleaved):
    x = normal(250, 5, 30)[rows].to(ops.device)
    metadata = metadata_of(ops, len(x))
    metadata.positions.copy_(torch.arange(250)[rows] * 4001)
    out = x.new_zeros(len(x), 5, 26, dtype=ops.dtype)
    ops.mla.norm_and_rope(
        out[..., :22], x[..., 3:25], _norm(ops, 22), _rope(ops, 8, interleaved), metadata
    )
    ops.mla.norm_and_rope(out, out, None, _rope(ops, 6, interleaved), metadata, sign=-1)
    return out


def layer_norm_in_place(ops, rows):
    x = (normal(250, 1, 90) + 3)[rows].to(ops.device)
    metadata = metadata_of(ops, len(x))
    metadata.positions.fill_(7)
    norm = replace(_norm(ops, 70), bias=ops.pack_floats(normal(70)))
    ops.mla.norm_and_rope(x[..., 5:75], x[..., 5:75], norm, _rope(ops, 8), metadata)
    return x


def hyper_connect(ops, rows, n=3, hidden_size=270, mixes=True):
    """Run the connections around two layers. Return the streams, and the final output."""
    residual = normal(250, n * hidden_size)[rows].to(ops.device)
    out = residual.new_empty(len(residual), hidden_size, dtype=ops.dtype)
    mix = residual.new_empty(len(residual), n * n + n)
    deltas = (
        normal(250, hidden_size, seed=1)[rows].to(ops.device, dtype)
        for dtype in (torch.float32, torch.float64)
    )
    for delta, num_logits in zip([None, *deltas], [n * (n * mixes + 2)] * 2 + [n], strict=True):
        weights = (
            normal(num_logits, n * hidden_size, scale=0.05),
            normal(num_logits, seed=2),
            normal(3, seed=3),
        )
        connection = HyperConnection(
            n, *map(ops.pack_floats, weights), sinkhorn_iterations=4, eps=1e-3, magnitude=1.5
        )
        ops.mla.hyper_connect(out, residual, delta, mix, connection, _norm(ops, hidden_size))
    return torch.cat([residual, out.float()], 1)


def _steps(ops, length, chunk, block_size):
    """Yield the positions and metadata of each step that prefills a sequence in chunks.

    Its blocks are shuffled, and each step begins with one row of another sequence.
    """
    blocks, layout = random.Random(0).sample(range(1, 200), 199), StateLayout(slots=2)
    for start in range(0, length, chunk):
        count = min(chunk, length - start)
        sequence = entry(
            start, [0] * count, blocks, block_size, slot=1, starts_slot=not start, initial_state=2
        )
        entries = [entry(0, [0], [0], block_size, initial_state=2), sequence]
        positions = torch.tensor([0, *range(start, start + count)])
        yield positions, batch_of(ops, entries, block_size, layout).metadata


def _pages(ops, dim, ratio, block_size, length):
    shape = (201 * -(-block_size // ratio), dim)
    entries = to_cache(torch.full(shape, torch.nan, device=ops.device), ops.kv_dtype)
    return PagedEntries(entries, ratio, block_size, length)


def mla_attention(
    ops, chunk, length, max_recent_entries=2**31 - 1, heads=19, dim=28, value_dim=20, pool_size=1
):
    """Attend as DeepSeek-V3 does, over one cache entry for each token, or over two of its pools."""
    pages, outputs = _pages(ops, dim, 1, 7, length), []
    for positions, metadata in _steps(ops, length, chunk, 7):
        q, x = (
            t[positions].to(ops.device, ops.dtype)
            for t in (normal(length, heads, dim), normal(length, dim))
        )
        pages.entries[metadata.slot_mapping.long()] = to_cache(x, ops.kv_dtype)
        metadata.positions[0] = -1
        outputs.append(q.new_empty(len(q), heads, value_dim))
        pools = (metadata.positions + 1) // pool_size
        selected = torch.stack([pools // 3, pools * 2 // 3], 1) if pool_size > 1 else None
        arguments = metadata, pages, max_recent_entries, selected
        ops.mla.attend(outputs[-1], q, 0.3, *arguments, pool_size=pool_size)
        assert not outputs[-1][0].any()
    return torch.cat([out[1:] for out in outputs])


def compressed_attention(ops, chunk, length, ratio, heads=3, dim=20, window=6):
    """Attend as DeepSeek-V4 does, over a small window and compressed entries.

    At ratio 4 the groups overlap, and the indexer selects five entries.
    """
    groups_pooled = 2 if ratio == 4 else 1
    outputs = []
    pages, sinks = _pages(ops, dim, ratio, 6, length), ops.pack_floats(normal(heads, seed=1))
    compressor = Compressor(
        ops.pack_floats(normal(ratio, groups_pooled * dim)), _norm(ops, dim), _rope(ops, 8)
    )
    rings = torch.full(
        (3, groups_pooled * ratio, 2 * groups_pooled * dim), torch.nan, device=ops.device
    )
    rings[2, :, : groups_pooled * dim], rings[2, :, groups_pooled * dim :] = 0, -torch.inf
    windows = torch.full((3, window, dim), torch.nan, dtype=ops.dtype, device=ops.device)
    inputs = normal(length, rings.shape[2] + heads, seed=2)
    for positions, metadata in _steps(ops, length, chunk, 6):
        x, weights = inputs[positions].to(ops.device).split([rings.shape[2], heads], 1)
        q, window_rows = (
            t[positions].to(ops.device, ops.dtype)
            for t in (normal(length, heads, dim), normal(length, dim, seed=3))
        )
        ops.mla.compress(x, rings, compressor, pages, metadata)
        selected = metadata.tokens.new_zeros(len(q), 5) if ratio == 4 else None
        if ratio == 4:
            ops.mla.select_entries(selected, q, weights, pages, metadata)
        outputs.append(torch.empty_like(q))
        sliding_window = Window(window_rows, windows)
        ops.mla.attend(
            outputs[-1],
            q,
            0.3,
            metadata,
            pages,
            selected=selected,
            window=sliding_window,
            sinks=sinks,
        )
        ops.mla.update_ring(rings, x, metadata.recurrent)
        ops.mla.update_ring(windows, window_rows, metadata.recurrent)
    return torch.cat([out[1:] for out in outputs])


def window_attention(ops, chunk, length, heads=34, kv_heads=2, dim=12, window=6):
    """Attend as gpt-oss's windowed layers do, with a value and a key for each KV head."""
    rings = torch.full((3, window, kv_heads * 2 * dim), torch.nan, device=ops.device).to(ops.dtype)
    sinks, outputs = ops.pack_floats(normal(heads, seed=1)), []
    for positions, metadata in _steps(ops, length, chunk, 6):
        q, entries = (
            t[positions].to(ops.device, ops.dtype)
            for t in (normal(length, heads, dim), normal(length, rings.shape[2], seed=3))
        )
        outputs.append(torch.empty_like(q))
        recent = Window(entries, rings, kv_heads)
        ops.mla.attend(outputs[-1], q, 0.3, metadata, None, window=recent, sinks=sinks)
        ops.mla.update_ring(rings, entries, metadata.recurrent)
    return torch.cat([out[1:] for out in outputs])
