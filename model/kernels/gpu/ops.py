"""Shapes, grids and buffers for the Triton kernels. No launch depends on a tensor's values."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from collectives.expert_placement import GRID
from model.batch import SPAN_ROWS, Batch, Rows, Scan, Verdicts
from model.kernels.gpu.grids import blocks_of, lanes_for
from model.kernels.gpu.mla import TritonLatent
from model.kernels.gpu.triton import attention, gemm, recurrent, rowwise
from model.kernels.reference.ops import Kernels
from model.kernels.types import Experts, Heads, KVCache, Matrix, Norm, Recurrence, Routing, States

# Up to this many rows, attention shares a sequence's keys out between programs. Bits are the same.
SPLIT_ROWS = 16
SPLIT_PROGRAMS = 512
# Without fusion, an expression rounds the same way in whichever kernel it stands.
OPTIONS = {"enable_fp_fusion": False}


def _attention_sizes(heads: Heads, cache: KVCache) -> tuple[int, ...]:
    return heads.queries, heads.kv, heads.dim, max(lanes_for(heads.dim), 16), cache.block_size


class TritonKernels(Kernels):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._interpreted = device.type == "cpu"
        target = "interpreter"
        if device.type == "cuda":
            target = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        self.variant = f"triton-{triton.__version__}-{target}"
        self.capturable = device.type == "cuda"
        # Three stages of these tiles fit the 99 KB of shared memory of the smallest Ampere cards.
        self._depth = 128 if dtype is torch.bfloat16 else 32
        self._keys = 64 if dtype is torch.bfloat16 else 16
        self.latent = TritonLatent(dtype, self.launch, self._interpreted)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        kernel[grid](*arguments, **options, **OPTIONS)

    def _new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def add_norm(self, stream: Tensor, delta: Tensor | None, scale: float, norm: Norm) -> Tensor:
        count, width = stream.shape
        out = self._new(count, width)
        arguments = (
            out,
            stream,
            delta,
            norm.weight,
            float(scale),
            norm.eps,
            width,
            lanes_for(width),
        )
        self.launch(rowwise.add_norm, (count,), *arguments)
        return out

    def linear(self, x: Tensor, matrix: Matrix, name: str = "linear") -> Tensor:
        out = self._new(x.shape[0], matrix.width, dtype=torch.float32)
        part: Matrix | None = matrix
        while part:
            self._product(out[:, None, matrix.width - part.width :], x, part)
            part = part.after
        return out

    def gated(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._new(x.shape[0], matrix.outputs)
        self._product(out[:, None], x, matrix, gated=True)
        return out

    def diagonal(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        self._product(out, x, matrix)

    def _tiling(self, matrix: Matrix, gated: bool) -> tuple[int, tuple[object, ...]]:
        """The number of column tiles, and the arguments that every product ends with."""
        form, limit = matrix.format, None if math.isinf(matrix.limit) else matrix.limit
        return blocks_of(matrix.outputs * (1 + gated), gemm.TILE_COLUMNS), (
            matrix.outputs, matrix.inputs, gated, limit, form.code, form.group,
            matrix.data.shape[-1], form.scales_at(matrix.inputs),
            min(self._depth, form.group or self._depth), self._interpreted,
        )  # fmt: skip

    def _product(self, out: Tensor, x: Tensor, matrix: Matrix, gated: bool = False) -> None:
        count, blocks, _ = out.shape
        tiles, sizes = self._tiling(matrix, gated)
        self.launch(
            gemm.product, (blocks_of(count, gemm.TILE_ROWS), tiles, blocks), out, x,
            matrix.data, matrix.bias, count, blocks, out.stride(0) // blocks, *sizes,
        )  # fmt: skip

    def experts(self, x: Tensor, ids: Tensor, shares: Tensor, experts: Experts) -> Tensor:
        (count, top_k), first, held = ids.shape, experts.held.start, len(experts.held)
        lists, sizes = self._new(held, count, dtype=torch.int32), self._new(held, dtype=torch.int32)
        self.launch(gemm.dispatch, (held,), lists, sizes, ids, count, first, top_k)
        hidden = self._new(count * top_k, experts.inner)
        y = self._new(count * top_k, experts.width, dtype=torch.float32)
        for out, source, weights, gated in (
            (hidden, x, experts.gate_up, True),
            (y, hidden, experts.down, False),
        ):
            tiles, shape = self._tiling(weights, gated)
            self.launch(
                gemm.expert_product, (tiles, min(held, count * top_k)), out, source,
                weights.data, lists, sizes, count, held, lanes_for(held),
                top_k if gated else 1, *shape,
            )  # fmt: skip
        total = self._new(count, experts.width, dtype=torch.float64)
        self.launch(
            gemm.combine, (count, blocks_of(experts.width, gemm.COMBINE_COLUMNS)),
            total, y, ids, shares, first, held, experts.width, top_k, lanes_for(top_k), GRID,
        )  # fmt: skip
        return total

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        count, width = x.shape
        self.launch(rowwise.gate, (count,), x, gates, width, gates.shape[1], lanes_for(width))
        return x

    def gated_norm(self, x: Tensor, row: Tensor, norm: Norm, size: int, gate_first: bool) -> Tensor:
        count, width = x.shape
        out = self._new(count, width)
        self.launch(
            rowwise.gated_norm, (count, width // size), out, x, row, norm.weight, norm.eps, width,
            row.shape[1], size, lanes_for(size), gate_first, num_warps=1 if size <= 256 else 4,
        )  # fmt: skip
        return out

    def recur(self, x: Tensor, scan: Scan, layer: Recurrence, states: States) -> Tensor:
        (count, stride), (width, channels) = x.shape, layer.taps.shape
        mixed = self._new(count, layer.mixed, dtype=torch.float32)
        # Padding is on no walk, and every rank must find the same bytes in it.
        out = self._new(count, layer.values, dtype=torch.float32).zero_()
        walks, sequences = (scan.walks, scan.sources, scan.counts, scan.stops), len(scan.counts)
        sizes = (*layer.sizes, lanes_for(layer.key_dim))
        self.launch(
            recurrent.convolve, (sequences, blocks_of(channels, layer.key_dim) + 1), mixed, x,
            states.windows, layer.taps, layer.bias, layer.log_decay, layer.step_bias, *walks,
            stride, width, *sizes, lanes_for(layer.heads), layer.skip is None,
        )  # fmt: skip
        self.launch(
            recurrent.scan, (sequences, layer.heads, blocks_of(layer.value_dim, recurrent.COLUMNS)),
            out, mixed, states.h, states.stages, layer.skip, *walks, *sizes, num_warps=1,
        )  # fmt: skip
        return out

    def store(
        self, qkv: Tensor, rows: Rows, heads: Heads, norms: tuple[Norm, Norm] | None, cache: KVCache
    ) -> Tensor:
        count, sizes = qkv.shape[0], _attention_sizes(heads, cache)
        q = self._new(count, max(heads.queries, 1) * heads.dim)  # An empty one has no address.
        self.launch(
            attention.rotate_and_store,
            (count, blocks_of(heads.queries + 2 * heads.kv, attention.HEAD_LANES)),
            q, cache.keys, cache.values, qkv, cache.rotary,
            *([norm.weight for norm in norms] if norms else (None, None)),
            rows.positions, rows.slots, norms[0].eps if norms else 0.0, *sizes, heads.rotary_dim,
        )  # fmt: skip
        return q

    def attend(self, q: Tensor, rows: Rows, heads: Heads, cache: KVCache) -> Tensor:
        count, sizes, out = q.shape[0], _attention_sizes(heads, cache), torch.empty_like(q)
        lanes = sizes[3]
        spans, segments = rows.spans.shape[0], blocks_of(len(cache.rotary), attention.SEGMENT)
        splits = 1
        if count <= SPLIT_ROWS:
            splits = min(segments, blocks_of(SPLIT_PROGRAMS, spans * heads.kv))
        parts = self._new(
            count if splits > 1 else 1, heads.queries, segments, lanes + 4, dtype=torch.float32
        )
        tiles = blocks_of(min(count, SPAN_ROWS) * heads.queries // heads.kv, attention.QUERIES)
        self.launch(
            attention.attend, (spans, heads.kv, tiles * splits), out, parts, q, cache.keys,
            cache.values, rows.last_seen, rows.tables, rows.blocks, rows.spans,
            heads.scale * math.log2(math.e), splits, segments, *sizes,
            self._keys if lanes <= 128 else 16, self._interpreted,
            num_stages=2 if lanes * self.dtype.itemsize <= 512 else 1,
        )  # fmt: skip
        if splits > 1:
            self.launch(
                attention.merge_segments, (count, heads.queries), out, parts, rows.last_seen,
                segments, heads.queries, heads.dim, lanes, num_warps=1,
            )  # fmt: skip
        return out

    def route(self, logits: Tensor, rows: Rows, routing: Routing) -> tuple[Tensor, Tensor]:
        count, top_k, groups = logits.shape[0], routing.top_k, routing.groups
        size = logits.shape[1] // groups
        ids = self._new(count, top_k, dtype=torch.int32)
        shares = self._new(count, top_k, dtype=torch.float32)
        self.launch(
            rowwise.route, (count,), ids, shares, logits, routing.bias, routing.table, routing.load,
            routing.places, rows.tokens, rows.positions, float(routing.scale), groups, size,
            routing.kept_groups, routing.rooted, top_k, routing.normalize,
            lanes_for(groups), lanes_for(size), lanes_for(top_k), num_warps=1,
        )  # fmt: skip
        return ids, shares

    def best(self, logits: Tensor, first_id: int) -> Tensor:
        count, width = logits.shape
        keys = self._new(count, blocks_of(width, rowwise.LOGIT_LANES), dtype=torch.int64)
        self.launch(rowwise.best, tuple(keys.shape), keys, logits, first_id, width)
        return keys.amax(1)

    def fingerprint(self, stream: Tensor) -> Tensor:
        count, width = stream.shape
        out = self._new(count, dtype=torch.int64)
        self.launch(rowwise.fingerprint, (count,), out, stream, width, lanes_for(width))
        return out

    def judge(self, picks: Tensor, batch: Batch) -> Verdicts:
        count = batch.drafts.shape[0]
        verdicts = Verdicts(*(self._new(count, dtype=torch.int32) for _ in Verdicts._fields))
        self.launch(
            rowwise.judge, (count,), *verdicts, picks, batch.rows.tokens, batch.rows.positions,
            batch.last_known, batch.first_pick, batch.following, batch.drafts, num_warps=1,
        )  # fmt: skip
        return verdicts
