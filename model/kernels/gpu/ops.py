"""Allocates outputs and launches the Triton kernels. No launch depends on a tensor's values."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from lockstep.model.batch import (
    QUERY_TILE_ROWS,
    AttentionMetadata,
    Batch,
    RecurrentMetadata,
    Verdicts,
)
from lockstep.model.kernels.gpu.evidence import TritonEvidenceKernels
from lockstep.model.kernels.gpu.gemms import TritonGemms
from lockstep.model.kernels.gpu.grids import ceil_div, dot_size, next_power_of_2
from lockstep.model.kernels.gpu.mla import TritonMLAKernels
from lockstep.model.kernels.gpu.sampling import TritonSamplingKernels
from lockstep.model.kernels.gpu.triton import attention, causal_conv, recurrent, rowwise, verify
from lockstep.model.kernels.gpu.triton import routing as routing_kernels
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.reference.keys import best_tokens
from lockstep.model.kernels.types import (
    AttentionConfig,
    Experts,
    KVCache,
    Norm,
    PackedWeight,
    RecurrentState,
    RecurrentWeights,
    Routing,
)

# In a batch of up to this many rows, attention splits each sequence's keys between programs, and
# aims for SPLIT_PROGRAMS programs in all. The bits are the same with and without splits.
SPLIT_ROWS = 16
SPLIT_PROGRAMS = 512
# With multiply-add fusion off, an expression rounds in the same way in every kernel.
OPTIONS = {"enable_fp_fusion": False}


def _attention_sizes(heads: AttentionConfig, cache: KVCache) -> tuple[int, ...]:
    """Return the compile-time sizes that `store_kv` and `attend` both take."""
    return (
        heads.num_heads,
        heads.num_kv_heads,
        heads.head_dim,
        dot_size(heads.head_dim),
        cache.block_size,
    )


class TritonKernels(Kernels):
    """The back end for GPUs. On a CPU it runs through Triton's interpreter, for tests."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._interpreted = device.type == "cpu"
        super().__init__(
            device,
            dtype,
            TritonMLAKernels(dtype, self.launch, self._interpreted),
            TritonEvidenceKernels(self.launch),
            TritonSamplingKernels(self.launch),
        )
        target = "interpreter"
        if device.type == "cuda":
            target = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        self.variant = f"triton-{triton.__version__}-{target}"
        self.capturable = device.type == "cuda"
        self.gemms = TritonGemms(device, dtype, self.launch)
        self._tile_keys = 64 if dtype is torch.bfloat16 else 16

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        """Launch a kernel. Every launch goes through here, so that tests can record them."""
        kernel[grid](*arguments, **options, **OPTIONS)

    def _new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: float, norm: Norm) -> Tensor:
        num_rows, hidden_size = residual.shape
        out = self._new(num_rows, hidden_size)
        self.launch(
            rowwise.add_norm,
            (num_rows,),
            out,
            residual,
            delta,
            norm.weight,
            float(scale),
            norm.eps,
            hidden_size,
            next_power_of_2(hidden_size),
        )
        return out

    def linear(self, x: Tensor, weight: PackedWeight, name: str = "linear") -> Tensor:
        out = self._new(x.shape[0], weight.total_out_features, dtype=torch.float32)
        part: PackedWeight | None = weight
        while part:
            first_column = weight.total_out_features - part.total_out_features
            self.gemms.multiply(out[:, None, first_column:], x, part)
            part = part.next_part
        return out

    def gate_up(self, x: Tensor, weight: PackedWeight) -> Tensor:
        out = self._new(x.shape[0], weight.out_features)
        self.gemms.multiply(out[:, None], x, weight)
        return out

    def batched_gemm(self, out: Tensor, x: Tensor, weight: PackedWeight) -> None:
        self.gemms.multiply(out, x, weight)

    def experts(self, x: Tensor, ids: Tensor, routing_weights: Tensor, experts: Experts) -> Tensor:
        return self.gemms.experts(x, ids, routing_weights, experts)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        num_rows, dim = x.shape
        self.launch(
            rowwise.sigmoid_gate, (num_rows,), x, gates, dim, gates.shape[1], next_power_of_2(dim)
        )
        return x

    def gated_norm(self, x: Tensor, row: Tensor, norm: Norm, size: int, gate_first: bool) -> Tensor:
        num_rows, dim = x.shape
        out = self._new(num_rows, dim)
        self.launch(
            rowwise.gated_norm,
            (num_rows, dim // size),
            out,
            x,
            row,
            norm.weight,
            norm.eps,
            dim,
            row.shape[1],
            size,
            next_power_of_2(size),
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
        (num_rows, stride), (kernel_size, channels) = x.shape, layer.conv_weight.shape
        conv_out = self._new(num_rows, layer.conv_out_size, dtype=torch.float32)
        # Padding rows belong to no sequence, so the scan leaves them alone. They are zeroed because
        # every rank must find the same bytes in them.
        out = self._new(num_rows, layer.values_size, dtype=torch.float32).zero_()
        scan_metadata = (
            metadata.sequences,
            metadata.initial_states,
            metadata.num_writes,
            metadata.state_writes,
        )
        num_sequences = len(metadata.num_writes)
        self.launch(
            causal_conv.causal_conv,
            (num_sequences, ceil_div(channels, layer.key_dim) + 1),
            conv_out,
            x,
            states.conv_state,
            layer.conv_weight,
            layer.conv_bias,
            layer.log_decay,
            layer.step_bias,
            *scan_metadata,
            stride,
            kernel_size,
            *layer.sizes,
            next_power_of_2(layer.key_dim),
            next_power_of_2(layer.heads),
            layer.skip is None,
        )
        slice_size = dot_size(ceil_div(layer.key_dim, recurrent.WARPS))
        self.launch(
            recurrent.recurrent_scan,
            (num_sequences, layer.heads, ceil_div(layer.value_dim, recurrent.TILE_COLUMNS)),
            out,
            conv_out,
            states.h,
            states.fp32_buffers,
            states.open_chunk,
            layer.skip,
            *scan_metadata,
            *layer.sizes,
            dot_size(layer.key_dim) // slice_size,
            slice_size,
            num_warps=recurrent.WARPS,
        )
        self.mla.update_ring(states.open_chunk, conv_out[:, layer.keys_size :], metadata)
        return out

    def store_kv(
        self,
        qkv: Tensor,
        metadata: AttentionMetadata,
        heads: AttentionConfig,
        norms: tuple[Norm, Norm] | None,
        cache: KVCache,
    ) -> Tensor:
        num_rows, sizes = qkv.shape[0], _attention_sizes(heads, cache)
        # `q` gets at least one head, because an empty tensor has no address to pass.
        q = self._new(num_rows, max(heads.num_heads, 1) * heads.head_dim)
        self.launch(
            attention.store_kv,
            (num_rows, ceil_div(heads.num_heads + 2 * heads.num_kv_heads, attention.TILE_HEADS)),
            q,
            cache.keys,
            cache.values,
            qkv,
            cache.rotary,
            *([norm.weight for norm in norms] if norms else (None, None)),
            metadata.positions,
            metadata.slot_mapping,
            norms[0].eps if norms else 0.0,
            cache.key_scale,
            cache.value_scale,
            *sizes,
            heads.rotary_dim,
        )
        return q

    def attend(
        self,
        q: Tensor,
        metadata: AttentionMetadata,
        heads: AttentionConfig,
        cache: KVCache,
        sinks: Tensor | None = None,
    ) -> Tensor:
        num_rows, sizes, out = q.shape[0], _attention_sizes(heads, cache), torch.empty_like(q)
        dim_padded = dot_size(heads.head_dim)
        num_tiles = metadata.query_tiles.shape[0]
        num_segments = ceil_div(len(cache.rotary), attention.SEGMENT_KEYS)
        num_splits = 1
        if num_rows <= SPLIT_ROWS:
            num_splits = min(num_segments, ceil_div(SPLIT_PROGRAMS, num_tiles * heads.num_kv_heads))
        partials = self._new(
            num_rows if num_splits > 1 else 1,
            heads.num_heads,
            num_segments,
            dim_padded + 4,
            dtype=torch.float32,
        )
        programs_per_tile = ceil_div(
            min(num_rows, QUERY_TILE_ROWS) * heads.num_heads // heads.num_kv_heads,
            attention.TILE_QUERIES,
        )
        self.launch(
            attention.attend,
            (num_tiles, heads.num_kv_heads, programs_per_tile * num_splits),
            out,
            partials,
            q,
            cache.keys,
            cache.values,
            sinks,
            metadata.last_visible,
            metadata.block_table_offsets,
            metadata.block_tables,
            metadata.query_tiles,
            heads.scale * cache.key_scale * math.log2(math.e),
            cache.value_scale,
            num_splits,
            num_segments,
            *sizes,
            heads.window,
            self._tile_keys if dim_padded <= 128 else 16,
            self._interpreted,
            num_stages=2 if dim_padded * self.dtype.itemsize <= 512 else 1,
        )
        if num_splits > 1:
            self.launch(
                attention.merge_segments,
                (num_rows, heads.num_heads),
                out,
                partials,
                sinks,
                metadata.last_visible,
                num_segments,
                heads.num_heads,
                heads.head_dim,
                dim_padded,
                heads.window,
                num_warps=1,
            )
        return out

    def route(
        self, logits: Tensor, metadata: AttentionMetadata, routing: Routing
    ) -> tuple[Tensor, Tensor]:
        num_rows, top_k, num_groups = logits.shape[0], routing.top_k, routing.num_groups
        group_size = logits.shape[1] // num_groups
        ids = self._new(num_rows, top_k, dtype=torch.int32)
        routing_weights = self._new(num_rows, top_k, dtype=torch.float32)
        self.launch(
            routing_kernels.route,
            (num_rows,),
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
            num_groups,
            group_size,
            routing.top_k_groups,
            routing.sqrt_softplus,
            top_k,
            routing.normalize,
            next_power_of_2(num_groups),
            next_power_of_2(group_size),
            next_power_of_2(top_k),
            routing.map_columns,
            num_warps=1,
        )
        return ids, routing_weights

    def local_argmax(self, logits: Tensor, first_id: int) -> Tensor:
        num_rows, num_logits = logits.shape
        keys = self._new(num_rows, ceil_div(num_logits, verify.TILE_LOGITS), dtype=torch.int64)
        self.launch(verify.local_argmax, tuple(keys.shape), keys, logits, first_id, num_logits)
        return keys.amax(1)

    def global_argmax(self, keys: Tensor, vocab_size: int) -> Tensor:
        return best_tokens(keys, vocab_size)

    def accept_drafts(self, sampled_tokens: Tensor, batch: Batch) -> Verdicts:
        num_sequences = batch.num_drafts.shape[0]
        verdicts = Verdicts(
            *(self._new(num_sequences, dtype=torch.int32) for _ in Verdicts._fields)
        )
        self.launch(
            verify.accept_drafts,
            (num_sequences,),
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
