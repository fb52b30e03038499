"""The tuned CPU back end. It owns shapes and buffers; csrc/ does the arithmetic.

Every tensor that reaches it is contiguous, unless the reference says otherwise, and has the
dtype that the reference gives it.
"""

import importlib.util
import math
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from collectives.dispatch import GRID
from model.batch import AttentionMetadata, Batch, RecurrentMetadata, Verdicts
from model.kernels.cpu.memory import HugePages, Scratch, address, deltas
from model.kernels.cpu.mla import CpuMLAKernels
from model.kernels.cpu.replay import MAX_ROWS, CallReplay
from model.kernels.interface import Forward, Kernels
from model.kernels.types import (
    AttentionConfig,
    Buffer,
    Experts,
    KVCache,
    Norm,
    PackedWeight,
    RecurrentState,
    RecurrentWeights,
    Routing,
)
from model.quantization.formats import HostWeight

PANEL = 64


def variants() -> tuple[str, ...]:
    """The instruction sets that were built and that this processor runs, best first."""
    try:
        supported: tuple[str, ...] = _module("portable").supported()
    except ImportError:
        return ()
    return tuple(name for name in supported if importlib.util.find_spec(_module_name(name)))


def _module_name(variant: str) -> str:
    return f"model.kernels.cpu._{variant}"


def _module(variant: str) -> ModuleType:
    return importlib.import_module(_module_name(variant))


def _panels(weight: PackedWeight) -> tuple[int, ...]:
    data, form = weight.data, weight.format
    return (
        data.data_ptr(),
        weight.in_features,
        form.code,
        form.group,
        data.shape[-1] * data.itemsize,
    )


class CpuKernels(Kernels):
    panel = PANEL

    def __init__(self, dtype: torch.dtype, variant: str, threads: int) -> None:
        self.variant = f"native-{variant}"
        self._pages = HugePages()
        self._scratch = Scratch({})
        self._c = _module(variant)
        self._c.set_threads(threads)
        suffix = str(dtype).replace("torch.", "_")
        self._replay = CallReplay()
        self._typed: dict[str, Callable[..., None]] = {
            name.removesuffix(suffix): partial(self.call, kernel)
            for name, kernel in vars(self._c).items()
            if callable(kernel)
        }
        super().__init__(torch.device("cpu"), dtype, CpuMLAKernels(dtype, self._typed))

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
        return self._pages.take(size).view(dtype).view(shape)

    def _lay_out(self, data: Tensor, *weights: list[HostWeight]) -> None:
        form, inputs = weights[0][0].format, weights[0][0].in_features
        whole = (torch.cat([p.data for p in w]) if len(w) > 1 else w[0].data for w in weights)
        first, *up = (rows.to(data.dtype).contiguous() for rows in whole)
        both = (
            data.data_ptr(),
            first.data_ptr(),
            up[0].data_ptr() if up else 0,
            len(first),
            inputs,
        )
        if form.bits:
            sizes = form.group, form.row_bytes(inputs), form.scales_at(inputs)
            self._c.pack_coded(*both, form.code, *sizes)
        else:
            self._typed["pack"](*both)

    def buffer(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return self._scratch[name, rows, width, dtype]

    def reserve(self, buffers: dict[Buffer, int]) -> None:
        self._replay = CallReplay()
        self._scratch = Scratch(
            {b: self.empty(rows, b.width, dtype=b.dtype).zero_() for b, rows in buffers.items()}
        )

    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: float, norm: Norm) -> Tensor:
        count, width = residual.shape
        out = self._scratch["add_norm", count, width, self.dtype]
        self._typed["add_norm"](
            out.data_ptr(),
            residual.data_ptr(),
            *deltas(delta),
            norm.weight.data_ptr(),
            count,
            width,
            scale,
            norm.eps,
        )
        return out

    def linear(self, x: Tensor, weight: PackedWeight, name: str = "linear") -> Tensor:
        count, width = x.shape[0], weight.total_out_features
        out = self._scratch[name, count, width, torch.float32]
        part: PackedWeight | None = weight
        while part:
            self._typed["linear"](
                out.data_ptr() + 4 * (width - part.total_out_features),
                x.data_ptr(),
                address(part.bias),
                count,
                part.out_features,
                width,
                *_panels(part),
            )
            part = part.next_part
        return out

    def swiglu(self, x: Tensor, weight: PackedWeight) -> Tensor:
        count = x.shape[0]
        out = self._scratch["gated", count, weight.out_features, self.dtype]
        self._typed["gated"](
            out.data_ptr(),
            x.data_ptr(),
            count,
            weight.out_features,
            weight.swiglu_limit,
            *_panels(weight),
        )
        return out

    def batched_gemm(self, out: Tensor, x: Tensor, weight: PackedWeight) -> None:
        stride = out.stride(0) // out.shape[1]
        self._typed["diagonal"](out.data_ptr(), x.data_ptr(), *out.shape, stride, *_panels(weight))

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        self._typed["gate"](x.data_ptr(), gates.data_ptr(), *x.shape, gates.shape[1])
        return x

    def gated_norm(self, x: Tensor, row: Tensor, norm: Norm, size: int, gate_first: bool) -> Tensor:
        (count, width), stride = x.shape, row.shape[1]
        out = self._scratch["gated_norm", count, width, self.dtype]
        self._typed["gated_norm"](
            out.data_ptr(),
            x.data_ptr(),
            row.data_ptr() + 4 * (stride - width),
            norm.weight.data_ptr(),
            count,
            width,
            stride,
            size,
            gate_first,
            norm.eps,
        )
        return out

    def recurrent_scan(
        self,
        x: Tensor,
        metadata: RecurrentMetadata,
        layer: RecurrentWeights,
        states: RecurrentState,
    ) -> Tensor:
        count, stride = x.shape
        mixed = self._scratch["convolve", count, layer.mixed, torch.float32]
        out = self._scratch["recur", count, layer.values, torch.float32]
        walks = [
            t.data_ptr()
            for t in (
                metadata.sequences,
                metadata.initial_states,
                metadata.num_writes,
                metadata.state_writes,
            )
        ]
        walks.append(metadata.num_writes.shape[0])
        self._c.convolve(
            mixed.data_ptr(),
            x.data_ptr(),
            states.conv_state.data_ptr(),
            layer.conv_weight.data_ptr(),
            address(layer.conv_bias),
            layer.log_decay.data_ptr(),
            layer.step_bias.data_ptr(),
            *walks,
            stride,
            layer.conv_weight.shape[0],
            *layer.sizes,
            layer.skip is None,
        )
        walk = self._c.scan_float16 if states.h.dtype is torch.float16 else self._c.scan_float32
        walk(
            out.data_ptr(),
            mixed.data_ptr(),
            states.h.data_ptr(),
            address(states.fp32_buffers),
            address(layer.skip),
            *walks,
            *layer.sizes,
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
        self._typed["rotate_and_store"](
            qkv.data_ptr(),
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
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
        self, q: Tensor, metadata: AttentionMetadata, heads: AttentionConfig, cache: KVCache
    ) -> Tensor:
        out = self._scratch["attention", q.shape[0], heads.num_heads * heads.head_dim, self.dtype]
        self._typed["attend"](
            out.data_ptr(),
            q.data_ptr(),
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            metadata.last_visible.data_ptr(),
            metadata.block_table_offsets.data_ptr(),
            metadata.block_tables.data_ptr(),
            metadata.query_tiles.data_ptr(),
            metadata.query_tiles.shape[0],
            heads.num_heads,
            heads.num_kv_heads,
            heads.head_dim,
            cache.block_size,
            heads.scale,
        )
        return out

    def route(
        self, logits: Tensor, metadata: AttentionMetadata, routing: Routing
    ) -> tuple[Tensor, Tensor]:
        count, experts = logits.shape
        ids = self._scratch["route", count, routing.top_k, torch.int32]
        routing_weights = self._scratch["route", count, routing.top_k, torch.float32]
        self._typed["route"](
            ids.data_ptr(),
            routing_weights.data_ptr(),
            logits.data_ptr(),
            address(routing.bias),
            address(routing.hash_table),
            address(routing.expert_load),
            address(routing.expert_map),
            metadata.tokens.data_ptr(),
            metadata.positions.data_ptr(),
            count,
            experts,
            routing.top_k,
            routing.num_groups,
            routing.top_k_groups,
            routing.sqrt_softplus,
            routing.normalize,
            routing.scale,
        )
        return ids, routing_weights

    def experts(self, x: Tensor, ids: Tensor, routing_weights: Tensor, experts: Experts) -> Tensor:
        count, top_k = ids.shape
        out = self._scratch["experts", count, experts.hidden_size, torch.float64]
        self._typed["experts"](
            out.data_ptr(),
            x.data_ptr(),
            ids.data_ptr(),
            routing_weights.data_ptr(),
            count,
            top_k,
            experts.shard.start,
            len(experts.shard),
            experts.gate_up.swiglu_limit,
            GRID,
            *_panels(experts.gate_up),
            *_panels(experts.down),
        )
        return out

    def local_argmax(self, logits: Tensor, first_id: int) -> Tensor:
        out = torch.empty(logits.shape[0], dtype=torch.int64)
        self._c.best(out.data_ptr(), logits.data_ptr(), *logits.shape, first_id)
        return out

    def global_argmax(self, keys: Tensor) -> Tensor:
        out = torch.empty(keys.shape[1], dtype=torch.int32)
        self._c.token_of(out.data_ptr(), keys.data_ptr(), *keys.shape)
        return out

    def accept_drafts(self, sampled_tokens: Tensor, batch: Batch) -> Verdicts:
        out, rows = torch.empty(3, len(batch.num_drafts), dtype=torch.int32), batch.metadata
        given = (
            batch.last_known_row,
            batch.first_logits_index,
            batch.next_prompt_token,
            batch.num_drafts,
        )
        tensors = (out, sampled_tokens, rows.tokens, rows.positions, *given)
        self._c.judge(*map(address, tensors), out.shape[1])
        return Verdicts(*out.unbind())

    def fingerprint(self, residual: Tensor) -> Tensor:
        out = torch.empty(residual.shape[0], dtype=torch.int64)
        self._c.fingerprint(out.data_ptr(), residual.data_ptr(), *residual.shape)
        return out
