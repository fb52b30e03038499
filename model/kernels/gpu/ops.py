"""Allocates outputs and launches the Triton kernels. No launch depends on a tensor's values."""

import math

import torch
import triton
from torch import Tensor

from lockstep.collectives.dispatch import GRID, MAX_CHECKED_SUM, RowCopier
from lockstep.model.batch import (
    QUERY_TILE_ROWS,
    AttentionMetadata,
    Batch,
    RecurrentMetadata,
    Verdicts,
)
from lockstep.model.kernels.gpu.dispatch import TritonRowCopier
from lockstep.model.kernels.gpu.evidence import TritonEvidenceKernels
from lockstep.model.kernels.gpu.gemms import TritonGemms, sum_outputs
from lockstep.model.kernels.gpu.grids import ceil_div, dot_size, next_power_of_2, row_warps
from lockstep.model.kernels.gpu.launcher import CheapChecks, Launcher, alarm_tensors
from lockstep.model.kernels.gpu.mla import TritonMLAKernels
from lockstep.model.kernels.gpu.returns import TritonReturnPacker
from lockstep.model.kernels.gpu.sampling import TritonSamplingKernels
from lockstep.model.kernels.gpu.triton import (
    attention,
    causal_conv,
    recurrent,
    rowwise,
    shards,
    store_kv,
    verify,
)
from lockstep.model.kernels.gpu.triton import experts as expert_kernels
from lockstep.model.kernels.gpu.triton import routing as routing_kernels
from lockstep.model.kernels.gpu.work_lists import LISTED_UNITS, plan_splits
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.packing import GPU_VALUES_PER_GATHER
from lockstep.model.kernels.returns import ReturnPacker
from lockstep.model.kernels.types import (
    SHARD_HEADER,
    Alarm,
    AttentionConfig,
    ExpertChecks,
    Experts,
    ExpertSum,
    KVCache,
    Norm,
    PackedWeight,
    RecurrentState,
    RecurrentWeights,
    Routing,
    RowScale,
    shard_bounds,
)

# In a batch of up to this many rows, the programs that sum the experts share each row.
SHARED_SUM_ROWS = 64
NO_CHECKS = (None,) * 12  # The last arguments of `sum_experts`.


def _attention_sizes(heads: AttentionConfig, cache: KVCache) -> tuple[int, ...]:
    """Return the compile-time sizes that `store_kv` and `attend` both take."""
    return (
        heads.num_heads,
        heads.num_kv_heads,
        heads.head_dim,
        dot_size(heads.head_dim),
        cache.block_size,
    )


def _as_words(rows: Tensor, packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """View the rows and the packed values as integers of one size, and then their checksums."""
    word = torch.int16 if rows.itemsize == torch.int16.itemsize else torch.int32
    return rows.view(word), packed[..., SHARD_HEADER:].view(word), packed.view(torch.int64)


PATCHES_PER_PROGRAM = 128


class TritonKernels(Kernels):
    """The back end for GPUs. On a CPU it runs through Triton's interpreter, for tests."""

    values_per_gather = GPU_VALUES_PER_GATHER

    def __init__(
        self, device: torch.device, dtype: torch.dtype, launch: Launcher | None = None
    ) -> None:
        self.launch = launch = launch or Launcher(device)
        self._checks = CheapChecks()
        super().__init__(
            device,
            dtype,
            TritonMLAKernels(launch, dtype, self._checks),
            TritonEvidenceKernels(launch),
            TritonSamplingKernels(launch),
            self._checks,
        )
        target = "interpreter" if launch.card.is_interpreter else f"sm_{launch.card.capability}"
        self.variant = f"triton-{triton.__version__}-{target}"
        self.capturable = device.type == "cuda"
        self.gemms = TritonGemms(launch, dtype)

    def _new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: float, norm: Norm) -> Tensor:
        return self._add_norm(residual, delta, scale, norm, (None,) * 4)

    def settle_and_norm(
        self, residual: Tensor, output: ExpertSum, scale: float, norm: Norm
    ) -> Tensor:
        due: tuple[object, ...] = None, None, None
        if evidence := output.received:
            due = evidence.rows, evidence.layer, output.positions
        return self._add_norm(residual, output.total, scale, norm, (output.shared, *due))

    def _add_norm(
        self,
        residual: Tensor,
        delta: Tensor | None,
        scale: float,
        norm: Norm,
        to_settle: tuple[object, ...],
    ) -> Tensor:
        num_rows, hidden_size = residual.shape
        out = self._new(num_rows, hidden_size)
        self.launch(
            rowwise.add_norm,
            (num_rows,),
            *self._checks.tensors,
            out,
            residual,
            delta,
            norm.weight,
            float(scale),
            norm.eps,
            hidden_size,
            next_power_of_2(hidden_size),
            *to_settle,
            MAX_CHECKED_SUM,
            GRID,
            num_warps=row_warps(hidden_size),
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

    def sum_outputs(self, weight: PackedWeight) -> Tensor:
        return sum_outputs(weight)

    def experts(self, x: Tensor, ids: Tensor, routing_weights: Tensor, experts: Experts) -> Tensor:
        return self._experts(x, ids, routing_weights, experts, None)

    def checked_experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, checks: ExpertChecks
    ) -> Tensor:
        return self._experts(x, ids, weights, experts, checks)

    def _experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, checks: ExpertChecks | None
    ) -> Tensor:
        of_checks: tuple[object, ...] = NO_CHECKS
        if checks:
            evidence, positions, residual, logits, limit = checks
            tables = evidence.rows, evidence.layer, evidence.wrong_experts
            sizes = residual.shape[1], x.shape[1], logits.shape[1], len(evidence.wrong_experts)
            of_checks = limit, *tables, positions, residual, x, logits, *sizes
        alarm = experts.down.known.alarm if experts.down.known else None
        outputs = self.expert_outputs(x, ids, experts)
        return self._sum_experts(outputs, ids, weights, experts.shard, alarm, of_checks)

    def expert_outputs(self, x: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        return self.gemms.experts(x, ids, experts).view(len(ids), -1)

    def weigh_outputs(
        self, outputs: Tensor, ids: Tensor, routing_weights: Tensor, experts: Experts
    ) -> Tensor:
        placed = range(experts.num_placed)
        return self._sum_experts(outputs, ids, routing_weights, placed, self.guards.alarm)

    def _sum_experts(
        self,
        outputs: Tensor,
        ids: Tensor,
        weights: Tensor,
        shard: range,
        alarm: Alarm | None,
        of_checks: tuple[object, ...] = NO_CHECKS,
    ) -> Tensor:
        (num_rows, top_k), hidden_size = ids.shape, outputs.numel() // ids.numel()
        total = self._new(num_rows, hidden_size, dtype=torch.float64)
        column_tiles = ceil_div(hidden_size, expert_kernels.COMBINE_COLUMNS)
        self.launch(
            expert_kernels.sum_experts,
            (num_rows, column_tiles if num_rows <= SHARED_SUM_ROWS else 1),
            *alarm_tensors(alarm),
            total,
            outputs,
            ids,
            weights,
            self.launch.counters,
            shard.start,
            len(shard),
            hidden_size,
            next_power_of_2(hidden_size),
            GRID,
            top_k,
            next_power_of_2(top_k),
            *of_checks,
            num_warps=row_warps(hidden_size),
        )
        return total

    def row_copier(self) -> RowCopier:
        return TritonRowCopier(self.launch)

    def return_packer(self) -> ReturnPacker:
        return TritonReturnPacker(self.launch)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        num_rows, dim = x.shape
        sizes = dim, gates.shape[1], next_power_of_2(dim)
        self.launch(rowwise.sigmoid_gate, (num_rows,), *self._checks.tensors, x, gates, *sizes)
        return x

    def scale_columns(self, x: Tensor, columns: range, positions: Tensor, scale: RowScale) -> None:
        sizes = x.shape[1], columns.start, len(columns), next_power_of_2(len(columns))
        tensors = *self._checks.tensors, x, positions
        self.launch(rowwise.scale_columns, (len(x),), *tensors, *scale, *sizes)

    def gated_norm(
        self, x: Tensor, row: Tensor, norm: Norm, size: int, gate_first: bool, silu: bool = True
    ) -> Tensor:
        num_rows, dim = x.shape
        out = self._new(num_rows, dim)
        self.launch(
            rowwise.gated_norm,
            (num_rows, dim // size),
            *self._checks.tensors,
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
            silu,
            num_warps=1 if size <= 256 else 4,
        )
        return out

    def recurrent_scan(
        self,
        x: Tensor,
        metadata: RecurrentMetadata,
        layer: RecurrentWeights,
        states: RecurrentState,
        alarm: Alarm | None = None,
        steps: Tensor | None = None,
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
        conv_sums, h_sums, chunk_sums, buffer_sums = states.sums or (None,) * 4
        reports = metadata.alarm_rows, *alarm_tensors(alarm)
        self.launch(
            causal_conv.causal_conv,
            (num_sequences, ceil_div(channels, layer.key_dim) + layer.decays // layer.heads),
            conv_out,
            x,
            steps,
            states.conv_state,
            conv_sums,
            *reports,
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
            layer.min_log_decay,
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
            h_sums,
            buffer_sums,
            *reports,
            layer.skip,
            *scan_metadata,
            *layer.sizes,
            dot_size(layer.key_dim) // slice_size,
            slice_size,
            num_warps=recurrent.WARPS,
        )
        chunk_rows = conv_out[:, layer.keys_size :]
        self.mla.update_ring(states.open_chunk, chunk_rows, metadata, chunk_sums, alarm)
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
            store_kv.store_kv,
            (num_rows, ceil_div(heads.num_heads + heads.num_kv_heads, store_kv.TILE_HEADS)),
            *self._checks.tensors,
            q,
            cache.keys,
            cache.values,
            cache.sums,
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
        alarm: Alarm | None = None,
    ) -> Tensor:
        num_rows, sizes, out = q.shape[0], _attention_sizes(heads, cache), torch.empty_like(q)
        dim_padded, num_tiles = dot_size(heads.head_dim), len(metadata.query_tiles)
        tile_queries, num_warps = 64, 4 if dim_padded <= 128 else 8
        tile_keys = 64 if self.dtype is torch.bfloat16 and dim_padded <= 128 else 16
        if dim_padded > 128 and self.launch.card.shared_bytes < 128 << 10:
            tile_queries, num_warps = 32, 4  # The checks' sums over 64 would overfill that memory.
        num_segments = ceil_div(len(cache.rotary), attention.SEGMENT_KEYS)
        partials, num_workers = plan_splits(
            self.launch,
            num_rows,
            num_segments,
            heads.num_heads,
            heads.head_dim,
            heads.num_kv_heads * num_warps,
        )
        queries_per_tile = min(num_rows, QUERY_TILE_ROWS) * heads.num_heads // heads.num_kv_heads
        programs_per_tile = ceil_div(queries_per_tile, tile_queries)
        assert LISTED_UNITS * heads.num_kv_heads * programs_per_tile <= len(self.launch.counters)
        self.launch(
            attention.attend,
            (num_tiles + num_workers, heads.num_kv_heads, programs_per_tile),
            out,
            partials,
            self.launch.counters,
            q,
            cache.keys,
            cache.values,
            cache.sums,
            *alarm_tensors(alarm),
            sinks,
            metadata.last_visible,
            metadata.block_table_offsets,
            metadata.block_tables,
            metadata.query_tiles,
            heads.scale * cache.key_scale * math.log2(math.e),
            cache.value_scale,
            num_tiles,
            len(partials),
            *sizes,
            heads.window,
            tile_queries,
            tile_keys,
            3 if dim_padded * self.dtype.itemsize <= 512 else 1,
            self.launch.card.is_interpreter,
            num_warps=num_warps,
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
            *self._checks.tensors,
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

    def pack_shard(self, packed: Tensor, shard: Tensor) -> None:
        words, values, checksums = _as_words(shard, packed)
        sizes = words.stride(0), words.shape[1], values.stride(0), checksums.stride(0)
        self.launch(shards.pack_shard, (len(shard),), values, checksums, words, *sizes)

    def unpack_shards(
        self, out: Tensor, packed: Tensor, columns: tuple[range, ...], own: int
    ) -> None:
        words, values, checksums = _as_words(out, packed)
        self.launch(
            shards.unpack_shards,
            (len(out), len(columns)),
            *self._checks.tensors,
            words,
            values,
            checksums,
            shard_bounds(columns, self.device),
            own,
            out.shape[1],
            max(map(len, columns)),
            values.stride(1),
            checksums.stride(1),
        )

    def local_argmax(self, logits: Tensor, first_id: int) -> Tensor:
        num_rows, num_logits = logits.shape
        tiles, out = (
            ceil_div(num_logits, verify.TILE_LOGITS),
            self._new(num_rows, dtype=torch.int64),
        )
        assert num_rows <= len(self.launch.counters)
        self.launch(
            verify.local_argmax,
            (num_rows, tiles),
            out,
            out.new_empty(num_rows, tiles),
            self.launch.counters,
            logits,
            first_id,
            num_logits,
            next_power_of_2(tiles),
        )
        return out

    def global_argmax(self, keys: Tensor, vocab_size: int) -> Tensor:
        (ranks, num_rows), out = keys.shape, keys.new_empty(keys.shape[1], dtype=torch.int32)
        arguments = out, keys, vocab_size, ranks, next_power_of_2(ranks)
        self.launch(verify.global_argmax, (num_rows,), *arguments, num_warps=1)
        return out

    def patch_inputs(
        self, inputs: Tensor, patches: Tensor, results: Tensor, tables: Tensor, block_size: int
    ) -> None:
        count = patches.shape[1]
        grid = (ceil_div(count, PATCHES_PER_PROGRAM),)
        arguments = inputs, patches, results, tables, count, block_size, PATCHES_PER_PROGRAM
        self.launch(verify.patch_inputs, grid, *arguments)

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
