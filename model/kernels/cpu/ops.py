"""The tuned CPU back end. This module handles shapes and buffers, and csrc/ the arithmetic.

The C++ kernels take raw addresses and check nothing. So every tensor must be contiguous, unless the
interface says otherwise, and must have the dtype that the reference back end gives it.
"""

import ctypes
import importlib.util
import math
import weakref
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from lockstep.collectives.dispatch import GRID
from lockstep.model.batch import AttentionMetadata, Batch, RecurrentMetadata, Verdicts
from lockstep.model.kernels.cpu.evidence import CpuEvidenceKernels
from lockstep.model.kernels.cpu.guards import CpuBufferGuards
from lockstep.model.kernels.cpu.memory import (
    HugePages,
    Scratch,
    address,
    alarm_addresses,
    delta_addresses,
)
from lockstep.model.kernels.cpu.mla import CpuMLAKernels
from lockstep.model.kernels.cpu.replay import MAX_ROWS, CallReplay
from lockstep.model.kernels.cpu.sampling import CpuSamplingKernels
from lockstep.model.kernels.interface import Forward, Kernels
from lockstep.model.kernels.kv_cache import FP8_CACHE
from lockstep.model.kernels.types import (
    Alarm,
    AttentionConfig,
    Buffer,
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
from lockstep.model.quantization.formats import HostWeight

PANEL = 64  # Mirrored in csrc/panels.h.
FLOAT32_BYTES = 4
INSTRUCTION_SETS = ("amx", "avx512bf16", "avx512", "avx2", "portable")  # Fastest first.


def variants() -> tuple[str, ...]:
    """Return the instruction sets that were built and that this processor runs, fastest first."""
    try:
        supported: tuple[str, ...] = load_extension("portable").supported()
    except ImportError:
        return ()
    return tuple(name for name in supported if importlib.util.find_spec(_module_name(name)))


def _module_name(variant: str) -> str:
    return f"lockstep.model.kernels.cpu._{'avx512bf16' if variant == 'amx' else variant}"


def load_extension(variant: str) -> ModuleType:
    return importlib.import_module(_module_name(variant))


def _weight_arguments(weight: PackedWeight) -> tuple[int, ...]:
    """Return the fields of the C++ `PackedWeight`, which a GEMM kernel takes as arguments."""
    data, weight_format = weight.data, weight.format
    return (
        data.data_ptr(),
        weight.in_features,
        weight_format.code,
        weight_format.group_inputs(weight.in_features),
        data.shape[-1] * data.itemsize,
    )


def _answer_arguments(weight: PackedWeight) -> tuple[int, ...]:
    """Return the fields of the C++ `AnswerTensors`."""
    if not (known := weight.known):
        return (0,) * 6
    tensors = known.answers, known.probe, known.wrong, known.output_sums
    return *map(address, tensors), *alarm_addresses(known.alarm)


def _joined(parts: list[HostWeight]) -> Tensor:
    return torch.cat([part.data for part in parts]) if len(parts) > 1 else parts[0].data


class CpuKernels(Kernels):
    """Runs each operation as a C++ kernel, into the buffers that `reserve` has allocated."""

    panel = PANEL

    def __init__(self, dtype: torch.dtype, variant: str, threads: int) -> None:
        self.variant = f"native-{variant}"
        self._huge_pages = HugePages()
        self._scratch = Scratch({})
        self._extension = load_extension(variant)
        # These two hold for the whole process, which has one back end.
        self._extension.set_threads(threads)
        self._extension.allow_amx(variant == "amx")
        suffix = str(dtype).replace("torch.", "_")
        self._replay = CallReplay(self._extension)
        made = ctypes.c_int64()
        self._extension.new_guards(ctypes.addressof(made))
        weakref.finalize(self, self._extension.delete_guards, guards := made.value)
        # The kernels by name, where those for this dtype need no suffix. Calls through this table
        # can be recorded and replayed, and direct calls to `_extension` cannot.
        self._kernels: dict[str, Callable[..., None]] = {
            key: partial(self.call, kernel, *[guards] * (kernel.__doc__ == "guarded"))
            for name, kernel in vars(self._extension).items()
            for key in (name, name.removesuffix(suffix))
            if callable(kernel)
        }
        super().__init__(
            torch.device("cpu"),
            dtype,
            CpuMLAKernels(dtype, self._kernels),
            CpuEvidenceKernels(self._kernels),
            CpuSamplingKernels(self._kernels),
            CpuBufferGuards(self._kernels),
        )

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        if self._replay.calls is not None:
            self._replay.calls.append((function, arguments))
        function(*arguments)

    def run_recorded(
        self, owner: object, forward: Forward, residual: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        if len(residual) > MAX_ROWS:
            return forward(residual, metadata)
        return self._replay.run(owner, forward, residual, metadata)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        return self._huge_pages.take(size).view(dtype).view(shape)

    def _lay_out(self, data: Tensor, *weights: list[HostWeight]) -> None:
        weight_format, in_features = weights[0][0].format, weights[0][0].in_features
        first, *up = (_joined(parts).to(data.dtype).contiguous() for parts in weights)
        up_address = up[0].data_ptr() if up else 0
        arguments = (data.data_ptr(), first.data_ptr(), up_address, len(first), in_features)
        if weight_format.quantized:
            sizes = (
                weight_format.group_inputs(in_features),
                weight_format.row_bytes(in_features),
                weight_format.scales_offset(in_features),
            )
            self._extension.pack_quantized(*arguments, weight_format.code, *sizes)
        else:
            self._kernels["pack"](*arguments)

    def buffer(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return self._scratch[name, rows, width, dtype]

    def reserve(self, buffers: dict[Buffer, int]) -> None:
        self._replay = CallReplay(self._extension)
        self._scratch = Scratch(
            {b: self.empty(rows, b.width, dtype=b.dtype).zero_() for b, rows in buffers.items()}
        )

    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: float, norm: Norm) -> Tensor:
        return self._add_norm(residual, delta, None, scale, norm)

    def settle_and_norm(
        self, residual: Tensor, output: ExpertSum, scale: float, norm: Norm
    ) -> Tensor:
        out = self._add_norm(residual, output.total, output.shared, scale, norm)
        self.check_received(output)  # After the sum's last use.
        return out

    def _add_norm(
        self,
        residual: Tensor,
        delta: Tensor | None,
        shared: Tensor | None,
        scale: float,
        norm: Norm,
    ) -> Tensor:
        num_rows, hidden_size = residual.shape
        out = self._scratch["add_norm", num_rows, hidden_size, self.dtype]
        self._kernels["add_norm"](
            out.data_ptr(),
            residual.data_ptr(),
            *delta_addresses(delta),
            address(shared),
            norm.weight.data_ptr(),
            num_rows,
            hidden_size,
            scale,
            norm.eps,
        )
        return out

    def linear(self, x: Tensor, weight: PackedWeight, name: str = "linear") -> Tensor:
        num_rows, out_features = x.shape[0], weight.total_out_features
        out = self._scratch[name, num_rows, out_features, torch.float32]
        part: PackedWeight | None = weight
        while part:
            self._kernels["linear"](
                out.data_ptr() + FLOAT32_BYTES * (out_features - part.total_out_features),
                x.data_ptr(),
                address(part.bias),
                num_rows,
                part.out_features,
                out_features,
                *_weight_arguments(part),
                *_answer_arguments(part),
            )
            part = part.next_part
        return out

    def gate_up(self, x: Tensor, weight: PackedWeight) -> Tensor:
        assert weight.activation
        num_rows = x.shape[0]
        out = self._scratch["gate_up", num_rows, weight.out_features, self.dtype]
        self._kernels["gate_up"](
            out.data_ptr(),
            x.data_ptr(),
            num_rows,
            weight.out_features,
            *weight.activation,
            *_weight_arguments(weight),
            *_answer_arguments(weight),
        )
        return out

    def batched_gemm(self, out: Tensor, x: Tensor, weight: PackedWeight) -> None:
        stride = out.stride(0) // out.shape[1]
        self._kernels["batched_gemm"](
            out.data_ptr(),
            x.data_ptr(),
            *out.shape,
            stride,
            *_weight_arguments(weight),
            *_answer_arguments(weight),
        )

    def sum_outputs(self, weight: PackedWeight) -> Tensor:
        *matrices, rows, _ = weight.data.shape
        out = self.empty(math.prod(matrices), weight.in_features, dtype=torch.float32)
        arguments = out.data_ptr(), len(out), rows // PANEL, *_weight_arguments(weight)
        self._kernels["sum_outputs"](*arguments)
        return out

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        self._kernels["sigmoid_gate"](x.data_ptr(), gates.data_ptr(), *x.shape, gates.shape[1])
        return x

    def scale_columns(self, x: Tensor, columns: range, positions: Tensor, scale: RowScale) -> None:
        span = columns.start, len(columns)
        self._kernels["scale_columns"](x.data_ptr(), positions.data_ptr(), *x.shape, *span, *scale)

    def gated_norm(
        self, x: Tensor, row: Tensor, norm: Norm, size: int, gate_first: bool, silu: bool = True
    ) -> Tensor:
        (num_rows, dim), stride = x.shape, row.shape[1]
        out = self._scratch["gated_norm", num_rows, dim, self.dtype]
        self._kernels["gated_norm"](
            out.data_ptr(),
            x.data_ptr(),
            row.data_ptr() + FLOAT32_BYTES * (stride - dim),
            norm.weight.data_ptr(),
            num_rows,
            dim,
            stride,
            size,
            gate_first,
            silu,
            norm.eps,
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
        num_rows, stride = x.shape
        conv_out = self._scratch["causal_conv", num_rows, layer.conv_out_size, torch.float32]
        products = self._scratch["key_products", num_rows, layer.key_products_size, torch.float32]
        out = self._scratch["recurrent_scan", num_rows, layer.values_size, torch.float32]
        scan_metadata = (
            metadata.sequences.data_ptr(),
            metadata.initial_states.data_ptr(),
            metadata.num_writes.data_ptr(),
            metadata.state_writes.data_ptr(),
            metadata.num_writes.shape[0],
        )
        conv_sums, h_sums, chunk_sums, buffer_sums = map(address, states.sums or (None,) * 4)
        reports = metadata.alarm_rows.data_ptr(), *alarm_addresses(alarm)
        self._kernels["causal_conv"](
            conv_out.data_ptr(),
            x.data_ptr(),
            address(steps),
            states.conv_state.data_ptr(),
            conv_sums,
            layer.conv_weight.data_ptr(),
            address(layer.conv_bias),
            layer.log_decay.data_ptr(),
            layer.step_bias.data_ptr(),
            *scan_metadata,
            stride,
            layer.conv_weight.shape[0],
            *layer.sizes,
            layer.min_log_decay,
            layer.skip is None,
            *reports,
        )
        self._kernels[f"recurrent_scan_fp{8 * states.h.itemsize}_state"](
            out.data_ptr(),
            conv_out.data_ptr(),
            products.data_ptr(),
            states.h.data_ptr(),
            address(states.fp32_buffers),
            states.open_chunk.data_ptr(),
            address(layer.skip),
            *scan_metadata,
            num_rows,
            *layer.sizes,
            h_sums,
            buffer_sums,
            chunk_sums,
            *reports,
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
        norm_weights = [norm.weight.data_ptr() for norm in norms] if norms else (0, 0)
        self._kernels["store_kv"](
            qkv.data_ptr(),
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            address(cache.sums),
            cache.keys.dtype is FP8_CACHE,
            cache.key_scale,
            cache.value_scale,
            cache.rotary.data_ptr(),
            *norm_weights,
            metadata.positions.data_ptr(),
            metadata.slot_mapping.data_ptr(),
            qkv.shape[0],
            heads.num_heads,
            heads.num_kv_heads,
            heads.head_dim,
            cache.block_size,
            heads.rotary_dim,
            norms[0].eps if norms else 0.0,
        )
        return qkv

    def attend(
        self,
        q: Tensor,
        metadata: AttentionMetadata,
        heads: AttentionConfig,
        cache: KVCache,
        sinks: Tensor | None = None,
        alarm: Alarm | None = None,
    ) -> Tensor:
        out = self._scratch["attention", q.shape[0], heads.num_heads * heads.head_dim, self.dtype]
        self._kernels["attend"](
            out.data_ptr(),
            q.data_ptr(),
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            address(cache.sums),
            cache.keys.dtype is FP8_CACHE,
            cache.value_scale,
            address(sinks),
            metadata.last_visible.data_ptr(),
            metadata.block_table_offsets.data_ptr(),
            metadata.block_tables.data_ptr(),
            metadata.query_tiles.data_ptr(),
            metadata.query_tiles.shape[0],
            q.shape[0],
            heads.num_heads,
            heads.num_kv_heads,
            heads.head_dim,
            cache.block_size,
            heads.window,
            heads.scale * cache.key_scale,
            *alarm_addresses(alarm),
        )
        return out

    def route(
        self, logits: Tensor, metadata: AttentionMetadata, routing: Routing
    ) -> tuple[Tensor, Tensor]:
        num_rows, num_experts = logits.shape
        ids = self._scratch["route", num_rows, routing.top_k, torch.int32]
        routing_weights = self._scratch["route", num_rows, routing.top_k, torch.float32]
        self._kernels["route"](
            ids.data_ptr(),
            routing_weights.data_ptr(),
            logits.data_ptr(),
            address(routing.bias),
            address(routing.hash_table),
            address(routing.expert_load),
            address(routing.expert_map),
            metadata.tokens.data_ptr(),
            metadata.positions.data_ptr(),
            num_rows,
            num_experts,
            routing.top_k,
            routing.num_groups,
            routing.top_k_groups,
            routing.sqrt_softplus,
            routing.normalize,
            routing.scale,
            routing.map_columns,
        )
        return ids, routing_weights

    def experts(self, x: Tensor, ids: Tensor, routing_weights: Tensor, experts: Experts) -> Tensor:
        out = self._scratch["experts", ids.shape[0], experts.hidden_size, torch.float64]
        self._experts(out, x, ids, routing_weights, experts)
        return out

    def expert_outputs(self, x: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        num_rows, top_k = ids.shape
        out = self._scratch["expert outputs", num_rows, top_k * experts.hidden_size, self.dtype]
        self._experts(out, x, ids, None, experts)
        return out

    def weigh_outputs(
        self, outputs: Tensor, ids: Tensor, routing_weights: Tensor, experts: Experts
    ) -> Tensor:
        out = self._scratch["experts", ids.shape[0], experts.hidden_size, torch.float64]
        tensors = out, outputs, ids, routing_weights
        self._kernels["weigh_outputs"](*map(address, tensors), *ids.shape, out.shape[1], GRID)
        return out

    def _experts(
        self, out: Tensor, x: Tensor, ids: Tensor, routing_weights: Tensor | None, experts: Experts
    ) -> None:
        assert experts.gate_up.activation
        num_rows, top_k = ids.shape
        self._kernels["experts"](
            out.data_ptr(),
            x.data_ptr(),
            ids.data_ptr(),
            address(routing_weights),
            num_rows,
            top_k,
            experts.shard.start,
            len(experts.shard),
            *experts.gate_up.activation,
            GRID,
            *_weight_arguments(experts.gate_up),
            *_answer_arguments(experts.gate_up),
            address(experts.gate_up.bias),
            *_weight_arguments(experts.down),
            *_answer_arguments(experts.down),
            address(experts.down.bias),
        )

    def pack_shard(self, packed: Tensor, shard: Tensor) -> None:
        sizes = shard.shape[1] * shard.itemsize, shard.stride(0) * shard.itemsize
        self._kernels["pack_shard"](packed.data_ptr(), shard.data_ptr(), *packed.shape, *sizes)

    def unpack_shards(
        self, out: Tensor, packed: Tensor, columns: tuple[range, ...], own: int
    ) -> None:
        tensors = out, packed, shard_bounds(columns, self.device)
        self._kernels["unpack_shards"](
            *map(address, tensors), *packed.shape, out.shape[1], out.itemsize, own
        )

    def local_argmax(self, logits: Tensor, first_id: int) -> Tensor:
        out = torch.empty(logits.shape[0], dtype=torch.int64)
        self._extension.local_argmax(out.data_ptr(), logits.data_ptr(), *logits.shape, first_id)
        return out

    def global_argmax(self, keys: Tensor, vocab_size: int) -> Tensor:
        out = torch.empty(keys.shape[1], dtype=torch.int32)
        self._extension.global_argmax(out.data_ptr(), keys.data_ptr(), *keys.shape, vocab_size)
        return out

    def accept_drafts(self, sampled_tokens: Tensor, batch: Batch) -> Verdicts:
        num_sequences = len(batch.num_drafts)
        out = torch.empty(3, num_sequences, dtype=torch.int32)
        self._extension.accept_drafts(
            out.data_ptr(),
            sampled_tokens.data_ptr(),
            batch.metadata.tokens.data_ptr(),
            batch.metadata.positions.data_ptr(),
            batch.last_known_row.data_ptr(),
            batch.first_logits_index.data_ptr(),
            batch.next_prompt_token.data_ptr(),
            batch.num_drafts.data_ptr(),
            num_sequences,
        )
        return Verdicts(*out.unbind())
