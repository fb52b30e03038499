"""Random inputs for DeepSeek's operations, at sizes that fit no tile."""

import random

import torch

from model.kernels.mla_types import Compressor, HyperConnection, PagedEntries, RoPE, Window
from model.kernels.types import Norm
from scheduler.config import StateLayout
from tests.support.operands import batch_of, entry, normal, rotary, rows_of


def _turn(ops, dim, paired=True):
    return RoPE(ops.pack_floats(torch.tensor(rotary(dim, 1e4).frequencies)), 1.1, paired)


def _norm(ops, dim):
    return Norm(ops.pack_floats(normal(dim, seed=9)), 1e-5)


def turn(ops, rows, paired):
    x = normal(250, 5, 30)[rows].to(ops.device)
    placed = rows_of(ops, len(x))
    placed.positions.copy_(torch.arange(250)[rows] * 4001)
    out = x.new_zeros(len(x), 5, 26, dtype=ops.dtype)
    ops.mla.norm_and_rope(
        out[..., :22], x[..., 3:25], _norm(ops, 22), _turn(ops, 8, paired), placed
    )
    ops.mla.norm_and_rope(out, out, None, _turn(ops, 6, paired), placed, -1)
    return out


def connect(ops, rows, n=3, width=270):
    """Through two layers and out: the streams, and the last row that is read."""
    stream = normal(250, n * width)[rows].to(ops.device)
    out, mix = (
        stream.new_empty(len(stream), width, dtype=ops.dtype),
        stream.new_empty(len(stream), n * n + n),
    )
    deltas = (
        normal(250, width, seed=1)[rows].to(ops.device, kind)
        for kind in (torch.float32, torch.float64)
    )
    for delta, outputs in zip([None, *deltas], [n * (n + 2)] * 2 + [n], strict=True):
        weights = (
            normal(outputs, n * width, scale=0.05),
            normal(outputs, seed=2),
            normal(3, seed=3),
        )
        connection = HyperConnection(
            n, *map(ops.pack_floats, weights), sinkhorn_iterations=4, eps=1e-6
        )
        ops.mla.hyper_connect(out, stream, delta, mix, connection, _norm(ops, width))
    return torch.cat([stream, out.float()], 1)


def _steps(ops, length, chunk, block_size):
    """A sequence in chunks, in shuffled blocks, behind another's row."""
    blocks, layout = random.Random(0).sample(range(1, 200), 199), StateLayout(slots=2)
    for start in range(0, length, chunk):
        count = min(chunk, length - start)
        mine = entry(
            start, [0] * count, blocks, block_size, slot=1, starts_slot=not start, initial_state=2
        )
        entries = [entry(0, [0], [0], block_size, initial_state=2), mine]
        places = torch.tensor([0, *range(start, start + count)])
        yield places, batch_of(ops, entries, block_size, layout).metadata


def _pages(ops, dim, ratio, block_size, length):
    shape = (201 * -(-block_size // ratio), dim)
    entries = torch.full(shape, torch.nan, dtype=ops.dtype, device=ops.device)
    return PagedEntries(entries, ratio, block_size, length)


def paged(ops, chunk, length, reach=2**31 - 1, heads=19, dim=28, values=20):
    """As DeepSeek-V3 attends."""
    pages, outputs = _pages(ops, dim, 1, 7, length), []
    for places, rows in _steps(ops, length, chunk, 7):
        q, x = (
            t[places].to(ops.device, ops.dtype)
            for t in (normal(length, heads, dim), normal(length, dim))
        )
        pages.entries[rows.slot_mapping.long()] = x
        rows.positions[0] = -1
        outputs.append(q.new_empty(len(q), heads, values))
        ops.mla.attend(outputs[-1], q, 0.3, rows, pages, reach)
        assert not outputs[-1][0].any()
    return torch.cat([out[1:] for out in outputs])


def compressed(ops, chunk, length, ratio, heads=3, dim=20, window=6):
    """As DeepSeek-V4 does, with a small window. At ratio 4 groups overlap, and five are chosen."""
    spread, latent, outputs = 2 if ratio == 4 else 1, ops.mla, []
    pages, sinks = _pages(ops, dim, ratio, 6, length), ops.pack_floats(normal(heads, seed=1))
    compressor = Compressor(
        ops.pack_floats(normal(ratio, spread * dim)), _norm(ops, dim), _turn(ops, 8)
    )
    rings = torch.full((3, spread * ratio, 2 * spread * dim), torch.nan, device=ops.device)
    rings[2, :, : spread * dim], rings[2, :, spread * dim :] = 0, -torch.inf
    windows = torch.full((3, window, dim), torch.nan, dtype=ops.dtype, device=ops.device)
    inputs = normal(length, rings.shape[2] + heads, seed=2)
    for places, rows in _steps(ops, length, chunk, 6):
        x, weights = inputs[places].to(ops.device).split([rings.shape[2], heads], 1)
        q, fresh = (
            t[places].to(ops.device, ops.dtype)
            for t in (normal(length, heads, dim), normal(length, dim, seed=3))
        )
        latent.compress(x, rings, compressor, pages, rows)
        chosen = rows.tokens.new_zeros(len(q), 5) if ratio == 4 else None
        if ratio == 4:
            latent.select_entries(chosen, q, weights, pages, rows)
        outputs.append(torch.empty_like(q))
        near = Window(fresh, windows)
        latent.attend(outputs[-1], q, 0.3, rows, pages, chosen=chosen, window=near, sinks=sinks)
        latent.update_ring(rings, x, rows.recurrent)
        latent.update_ring(windows, fresh, rows.recurrent)
    return torch.cat([out[1:] for out in outputs])
