"""Shapes, grids and buffers for the Triton kernels. No launch depends on a tensor's values."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from collectives.dispatch import GRID
from model.batch import QUERY_TILE_ROWS, AttentionMetadata, Batch, RecurrentMetadata, Verdicts
from model.kernels.gpu.grids import blocks_of, lanes_for
from model.kernels.gpu.mla import TritonMLAKernels
from model.kernels.gpu.triton import attention, gemm, recurrent, rowwise
from model.kernels.interface import Kernels
from model.kernels.reference.ops import token_from_keys
from model.kernels.types import (
    AttentionConfig,
    Experts,
    KVCache,
    Norm,
    PackedWeight,
    RecurrentState,
    RecurrentWeights,
    Routing,
)

# Up to this many rows, attention shares a sequence's keys out between programs. Bits are the same.
SPLIT_ROWS = 16
SPLIT_PROGRAMS = 512
# Without fusion, an expression rounds the same way in whichever kernel it stands.
OPTIONS = {"enable_fp_fusion": False}


def _attention_sizes(heads: AttentionConfig, cache: KVCache) -> tuple[int, ...]:
    return (
        heads.num_heads,
        heads.num_kv_heads,
        heads.head_dim,
        max(lanes_for(heads.head_dim), 16),
        cache.block_size,
    )


class TritonKernels(Kernels):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._interpreted = device.type == "cpu"
        super().__init__(device, dtype, TritonMLAKernels(dtype, self.launch, self._interpreted))
        target = "interpreter"
        if device.type == "cuda":
            target = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        self.variant = f"triton-{triton.__version__}-{target}"
        self.capturable = device.type == "cuda"
        # Three stages of these tiles fit the 99 KB of shared memory of the smallest Ampere cards.
        self._depth = 128 if dtype is torch.bfloat16 else 32
        self._keys = 64 if dtype is torch.bfloat16 else 16

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        kernel[grid](*arguments, **options, **OPTIONS)

    def _new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: float, norm: Norm) -> Tensor:
        count, width = residual.shape
        out = self._new(count, width)
        arguments = (
            out,
            residual,
            delta,
            norm.weight,
            float(scale),
            norm.eps,
            width,
            lanes_for(width),
        )
        self.launch(rowwise.add_norm, (count,), *arguments)
        return out

    def linear(self, x: Tensor, weight: PackedWeight, name: str = "linear") -> Tensor:
        out = self._new(x.shape[0], weight.total_out_features, dtype=torch.float32)
        part: PackedWeight | None = weight
        while part:
            self._product(
                out[:, None, weight.total_out_features - part.total_out_features :], x, part
            )
            part = part.next_part
        return out

    def swiglu(self, x: Tensor, weight: PackedWeight) -> Tensor:
        out = self._new(x.shape[0], weight.out_features)
        self._product(out[:, None], x, weight, gated=True)
        return out

    def batched_gemm(self, out: Tensor, x: Tensor, weight: PackedWeight) -> None:
        self._product(out, x, weight)

    def _tiling(self, weight: PackedWeight, gated: bool) -> tuple[int, tuple[object, ...]]:
        """The number of column tiles, and the arguments that every product ends with."""
        form, limit = (
            weight.format,
            None if math.isinf(weight.swiglu_limit) else weight.swiglu_limit,
        )
        return blocks_of(weight.out_features * (1 + gated), gemm.TILE_COLUMNS), (
            weight.out_features,
            weight.in_features,
            gated,
            limit,
            form.code,
            form.group,
            weight.data.shape[-1],
            form.scales_at(weight.in_features),
            min(self._depth, form.group or self._depth),
            self._interpreted,
        )

    def _product(self, out: Tensor, x: Tensor, weight: PackedWeight, gated: bool = False) -> None:
        count, blocks, _ = out.shape
        tiles, sizes = self._tiling(weight, gated)
        self.launch(
            gemm.product,
            (blocks_of(count, gemm.TILE_ROWS), tiles, blocks),
            out,
            x,
            weight.data,
            weight.bias,
            count,
            blocks,
            out.stride(0) // blocks,
            *sizes,
        )

    def experts(self, x: Tensor, ids: Tensor, routing_weights: Tensor, experts: Experts) -> Tensor:
        (count, top_k), first, held = ids.shape, experts.shard.start, len(experts.shard)
        lists, sizes = self._new(held, count, dtype=torch.int32), self._new(held, dtype=torch.int32)
        self.launch(gemm.dispatch, (held,), lists, sizes, ids, count, first, top_k)
        hidden = self._new(count * top_k, experts.intermediate_size)
        y = self._new(count * top_k, experts.hidden_size, dtype=torch.float32)
        for out, source, weights, gated in (
            (hidden, x, experts.gate_up, True),
            (y, hidden, experts.down, False),
        ):
            tiles, shape = self._tiling(weights, gated)
            self.launch(
                gemm.expert_product,
                (tiles, min(held, count * top_k)),
                out,
                source,
                weights.data,
                lists,
                sizes,
                count,
                held,
                lanes_for(held),
                top_k if gated else 1,
                *shape,
            )
        total = self._new(count, experts.hidden_size, dtype=torch.float64)
        self.launch(
            gemm.combine,
            (count, blocks_of(experts.hidden_size, gemm.COMBINE_COLUMNS)),
            total,
            y,
            ids,
            routing_weights,
            first,
            held,
            experts.hidden_size,
            top_k,
            lanes_for(top_k),
            GRID,
        )
        return total

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        count, width = x.shape
        self.launch(rowwise.gate, (count,), x, gates, width, gates.shape[1], lanes_for(width))
        return x

    def gated_norm(self, x: Tensor, row: Tensor, norm: Norm, size: int, gate_first: bool) -> Tensor:
        count, width = x.shape
        out = self._new(count, width)
        self.launch(
            rowwise.gated_norm,
            (count, width // size),
            out,
            x,
            row,
            norm.weight,
            norm.eps,
            width,
            row.shape[1],
            size,
            lanes_for(size),
            gate_first,
            num_warps=1 if size <= 256 else 4,
        )
        return out

    def recurrent_scan(
        self,
        x: Tensor,
        metadata: RecurrentMetadata,
        layer: RecurrentWeights,
        states: RecurrentState,
    ) -> Tensor:
        (count, stride), (width, channels) = x.shape, layer.conv_weight.shape
        mixed = self._new(count, layer.mixed, dtype=torch.float32)
        # Padding is on no walk, and every rank must find the same bytes in it.
        out = self._new(count, layer.values, dtype=torch.float32).zero_()
        walks, sequences = (
            (
                metadata.sequences,
                metadata.initial_states,
                metadata.num_writes,
                metadata.state_writes,
            ),
            len(metadata.num_writes),
        )
        sizes = (*layer.sizes, lanes_for(layer.key_dim))
        self.launch(
            recurrent.convolve,
            (sequences, blocks_of(channels, layer.key_dim) + 1),
            mixed,
            x,
            states.conv_state,
            layer.conv_weight,
            layer.conv_bias,
            layer.log_decay,
            layer.step_bias,
            *walks,
            stride,
            width,
            *sizes,
            lanes_for(layer.heads),
            layer.skip is None,
        )
        self.launch(
            recurrent.scan,
            (sequences, layer.heads, blocks_of(layer.value_dim, recurrent.COLUMNS)),
            out,
            mixed,
            states.h,
            states.fp32_buffers,
            layer.skip,
            *walks,
            *sizes,
            num_warps=1,
        )
        return out

    def store_kv(
        self,
        qkv: Tensor,
        metadata: AttentionMetadata,
        heads: AttentionConfig,
        norms: tuple[Norm, Norm] | None,
        cache: KVCache,
    ) -> Tensor:
        count, sizes = qkv.shape[0], _attention_sizes(heads, cache)
        q = self._new(
            count, max(heads.num_heads, 1) * heads.head_dim
        )  # An empty one has no address.
        self.launch(
            attention.rotate_and_store,
            (count, blocks_of(heads.num_heads + 2 * heads.num_kv_heads, attention.HEAD_LANES)),
            q,
            cache.keys,
            cache.values,
            qkv,
            cache.rotary,
            *([norm.weight for norm in norms] if norms else (None, None)),
            metadata.positions,
            metadata.slot_mapping,
            norms[0].eps if norms else 0.0,
            *sizes,
            heads.rotary_dim,
        )
        return q

    def attend(
        self, q: Tensor, metadata: AttentionMetadata, heads: AttentionConfig, cache: KVCache
    ) -> Tensor:
        count, sizes, out = q.shape[0], _attention_sizes(heads, cache), torch.empty_like(q)
        lanes = sizes[3]
        spans, segments = (
            metadata.query_tiles.shape[0],
            blocks_of(len(cache.rotary), attention.SEGMENT),
        )
        splits = 1
        if count <= SPLIT_ROWS:
            splits = min(segments, blocks_of(SPLIT_PROGRAMS, spans * heads.num_kv_heads))
        parts = self._new(
            count if splits > 1 else 1, heads.num_heads, segments, lanes + 4, dtype=torch.float32
        )
        tiles = blocks_of(
            min(count, QUERY_TILE_ROWS) * heads.num_heads // heads.num_kv_heads, attention.QUERIES
        )
        self.launch(
            attention.attend,
            (spans, heads.num_kv_heads, tiles * splits),
            out,
            parts,
            q,
            cache.keys,
            cache.values,
            metadata.last_visible,
            metadata.block_table_offsets,
            metadata.block_tables,
            metadata.query_tiles,
            heads.scale * math.log2(math.e),
            splits,
            segments,
            *sizes,
            self._keys if lanes <= 128 else 16,
            self._interpreted,
            num_stages=2 if lanes * self.dtype.itemsize <= 512 else 1,
        )
        if splits > 1:
            self.launch(
                attention.merge_segments,
                (count, heads.num_heads),
                out,
                parts,
                metadata.last_visible,
                segments,
                heads.num_heads,
                heads.head_dim,
                lanes,
                num_warps=1,
            )
        return out

    def route(
        self, logits: Tensor, metadata: AttentionMetadata, routing: Routing
    ) -> tuple[Tensor, Tensor]:
        count, top_k, groups = logits.shape[0], routing.top_k, routing.num_groups
        size = logits.shape[1] // groups
        ids = self._new(count, top_k, dtype=torch.int32)
        routing_weights = self._new(count, top_k, dtype=torch.float32)
        self.launch(
            rowwise.route,
            (count,),
            ids,
            routing_weights,
            logits,
            routing.bias,
            routing.hash_table,
            routing.expert_load,
            routing.expert_map,
            metadata.tokens,
            metadata.positions,
            float(routing.scale),
            groups,
            size,
            routing.top_k_groups,
            routing.sqrt_softplus,
            top_k,
            routing.normalize,
            lanes_for(groups),
            lanes_for(size),
            lanes_for(top_k),
            num_warps=1,
        )
        return ids, routing_weights

    def local_argmax(self, logits: Tensor, first_id: int) -> Tensor:
        count, width = logits.shape
        keys = self._new(count, blocks_of(width, rowwise.LOGIT_LANES), dtype=torch.int64)
        self.launch(rowwise.best, tuple(keys.shape), keys, logits, first_id, width)
        return keys.amax(1)

    def global_argmax(self, keys: Tensor) -> Tensor:
        return token_from_keys(keys)

    def fingerprint(self, residual: Tensor) -> Tensor:
        count, width = residual.shape
        out = self._new(count, dtype=torch.int64)
        self.launch(rowwise.fingerprint, (count,), out, residual, width, lanes_for(width))
        return out

    def accept_drafts(self, sampled_tokens: Tensor, batch: Batch) -> Verdicts:
        count = batch.num_drafts.shape[0]
        verdicts = Verdicts(*(self._new(count, dtype=torch.int32) for _ in Verdicts._fields))
        self.launch(
            rowwise.judge,
            (count,),
            *verdicts,
            sampled_tokens,
            batch.metadata.tokens,
            batch.metadata.positions,
            batch.last_known_row,
            batch.first_logits_index,
            batch.next_prompt_token,
            batch.num_drafts,
            num_warps=1,
        )
        return verdicts
