"""DeepSeek's operations in plain torch. They read positions back to the host."""

import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata, RecurrentMetadata
from lockstep.model.kernels.kv_cache import from_cache, to_cache
from lockstep.model.kernels.mla_interface import MLAKernels
from lockstep.model.kernels.mla_types import (
    ALL_ENTRIES,
    Compressor,
    HyperConnection,
    PagedEntries,
    RoPE,
    Window,
)
from lockstep.model.kernels.types import Alarm, Norm


class TorchMLAKernels(MLAKernels):
    """The reference for DeepSeek's operations, which computes most of them row by row."""

    def norm_and_rope(
        self,
        out: Tensor,
        x: Tensor,
        norm: Norm | None,
        rope: RoPE | None,
        metadata: AttentionMetadata,
        sign: int = 1,
    ) -> None:
        out.copy_(_norm_and_rotate(x.float(), norm, rope, sign * metadata.positions[:, None]))

    def store_entries(
        self, pages: PagedEntries, entries: Tensor, metadata: AttentionMetadata
    ) -> None:
        slots = metadata.slot_mapping.where(metadata.positions >= 0, len(pages.entries) - 1)
        pages.entries.index_copy_(0, slots.long(), to_cache(entries, pages.entries.dtype))

    def update_ring(
        self,
        rings: Tensor,
        x: Tensor,
        metadata: RecurrentMetadata,
        sums: Tensor | None = None,
        alarm: Alarm | None = None,
    ) -> None:
        writes = metadata.state_writes.tolist()
        by_sequence = (
            metadata.sequences.tolist(),
            metadata.initial_states.tolist(),
            metadata.num_writes.tolist(),
        )
        for (first_row, _, first_write, first_position), initial_state, num_writes in zip(
            *by_sequence, strict=True
        ):
            ring, shift = rings[initial_state].clone(), first_position - first_row
            for before_row, state, _, _ in writes[first_write : first_write + num_writes]:
                for row in range(first_row, before_row):
                    ring[(row + shift) % len(ring)] = x[row]
                first_row = before_row
                if state >= 0:
                    rings[state] = ring

    def compress(
        self,
        x: Tensor,
        rings: Tensor,
        compressor: Compressor,
        pages: PagedEntries,
        metadata: AttentionMetadata,
    ) -> None:
        ratio, ring_size, dim = pages.ratio, rings.shape[1], pages.entries.shape[1]
        for row, position in enumerate(metadata.positions.tolist()):
            if position < 0 or (position + 1) % ratio:
                continue
            values, scores = _recent_rows(Window(x, rings), metadata, row, ring_size).chunk(2, 1)
            scores = scores + compressor.bias.repeat(ring_size // ratio, 1)
            if ring_size > ratio:
                values, scores = (
                    torch.cat([part[:ratio, :dim], part[ratio:, dim:]]) for part in (values, scores)
                )
            group_start = metadata.positions[row] + 1 - ratio
            pooled = (values * scores.softmax(0)).sum(0)
            entry = _norm_and_rotate(pooled, compressor.norm, compressor.rope, group_start)
            index = _entry_indices(pages, metadata, row)[-1]
            pages.entries[index] = to_cache(entry, pages.entries.dtype)

    def select_entries(
        self,
        out: Tensor,
        q: Tensor,
        weights: Tensor,
        pages: PagedEntries,
        metadata: AttentionMetadata,
        alarm: Alarm | None = None,
    ) -> None:
        for row in range(len(q)):
            entries = pages.entries[_entry_indices(pages, metadata, row)].float()
            scores = (entries @ q[row].float().T).relu() @ weights[row]
            top_k = scores.sort(descending=True, stable=True).indices[: out.shape[1]]
            out[row, : len(top_k)] = top_k.sort().values

    def attend(
        self,
        out: Tensor,
        q: Tensor,
        scale: float,
        metadata: AttentionMetadata,
        pages: PagedEntries | None,
        max_recent_entries: int = ALL_ENTRIES,
        selected: Tensor | None = None,
        window: Window | None = None,
        sinks: Tensor | None = None,
        alarm: Alarm | None = None,
        pool_size: int = 1,
    ) -> None:
        out.zero_()
        for row, position in enumerate(metadata.positions.tolist()):
            if position < 0:
                continue
            parts = []
            if window:
                count = min(position + 1, window.rings.shape[1])
                parts.append(_recent_rows(window, metadata, row, count).float())
            if pages:
                indices = _entry_indices(pages, metadata, row)
                if selected is None:
                    indices = indices[-max_recent_entries:]
                else:
                    pools, rest = indices.tensor_split([len(indices) // pool_size * pool_size])
                    chosen = pools.view(-1, pool_size)[selected[row, : len(indices) // pool_size]]
                    indices = torch.cat([chosen.flatten(), rest])
                parts.append(from_cache(pages.entries[indices]))
            kv_heads = window.kv_heads if window else 1
            entries = torch.cat(parts).unflatten(1, (kv_heads, -1)).transpose(0, 1)
            queries = q[row].float().unflatten(0, (kv_heads, -1))
            scores = queries @ entries[..., -q.shape[2] :].mT * scale
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(kv_heads, -1, 1)], 2)
            weights = scores.softmax(2)[..., : entries.shape[1]]
            out[row] = (weights @ entries[..., : out.shape[2]]).flatten(0, 1)

    def hyper_connect(
        self,
        out: Tensor,
        residual: Tensor,
        delta: Tensor | None,
        mix: Tensor,
        connection: HyperConnection,
        norm: Norm,
    ) -> None:
        n, eps, scales = connection.num_residuals, connection.eps, connection.scales
        streams = residual.view(len(residual), n, -1)
        if delta is not None:
            carried = mix[:, n:].unflatten(1, (n, n)).transpose(1, 2) @ streams
            streams.copy_(mix[:, :n, None] * delta.float()[:, None] + carried)
        raw = residual @ connection.projection.T * _inverse_rms(residual, norm.eps)
        read = (raw[:, :n] * scales[0] + connection.base[:n]).sigmoid() + eps
        row = (read[:, :, None] * streams).sum(1)
        out.copy_(row * _inverse_rms(row, norm.eps) * norm.weight)
        if raw.shape[1] == n:
            return
        write = (raw[:, n : 2 * n] * scales[1] + connection.base[n : 2 * n]).sigmoid()
        mix[:, :n] = connection.magnitude * write
        if raw.shape[1] == 2 * n:
            mix[:, :n] += eps
            mix[:, n:] = torch.eye(n, device=mix.device).flatten()
            return
        logits = raw[:, 2 * n :] * scales[2] + connection.base[2 * n :]
        matrix = logits.unflatten(1, (n, n)).softmax(2) + eps
        # Sinkhorn's iterations normalise the columns and the rows in turn.
        for axis in [1, *[2, 1] * (connection.sinkhorn_iterations - 1)]:
            matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
        mix[:, n:] = matrix.flatten(1)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _norm_and_rotate(x: Tensor, norm: Norm | None, rope: RoPE | None, positions: Tensor) -> Tensor:
    if norm and norm.bias is not None:
        x = torch.nn.functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    elif norm:
        x = x * _inverse_rms(x, norm.eps) * norm.weight
    if not rope:
        return x
    half = len(rope.frequencies)
    angles = (positions[..., None].float() * rope.frequencies).double()
    cos, sin = angles.cos().float() * rope.magnitude, angles.sin().float() * rope.magnitude
    rest, rotated = x.split([x.shape[-1] - 2 * half, 2 * half], -1)
    axis = -1 if rope.interleaved else -2
    a, b = rotated.unflatten(-1, (half, 2) if rope.interleaved else (2, half)).unbind(axis)
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    return torch.cat([rest, rotated], -1)


def _recent_rows(window: Window, metadata: AttentionMetadata, row: int, count: int) -> Tensor:
    """Return the last `count` rows of this row's sequence, up to and including this one."""
    assert metadata.recurrent
    sequence = metadata.sequence_ids[row]
    first, _, _, start = metadata.recurrent.sequences[sequence].tolist()
    ring = window.rings[metadata.recurrent.initial_states[sequence]]
    return torch.cat([ring.roll(-start, 0), window.step_rows[first : row + 1]])[-count:]


def _entry_indices(pages: PagedEntries, metadata: AttentionMetadata, row: int) -> Tensor:
    """Return the cache indices of this row's entries: those whose groups have ended by now."""
    ratio, block_size = pages.ratio, pages.block_size
    count = (int(metadata.positions[row]) + 1) // ratio
    last = torch.arange(count, device=metadata.block_tables.device) * ratio + ratio - 1
    blocks = metadata.block_tables[metadata.block_table_offsets[row] + last // block_size]
    entries_per_block = -(-block_size // ratio)
    return blocks * entries_per_block + last % block_size // ratio
