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

from collectives.expert_placement import GRID
from model.batch import Batch, Rows, Scan, Verdicts
from model.kernels.cpu.memory import HugePages, Scratch, address, deltas
from model.kernels.cpu.mla import NativeLatent
from model.kernels.cpu.replay import MOST_ROWS, Tapes, Work
from model.kernels.reference.ops import Kernels
from model.kernels.types import (
    Buffer,
    Experts,
    Heads,
    KVCache,
    Matrix,
    Norm,
    Recurrence,
    Routing,
    States,
)
from model.quantization.formats import Weight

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


def _panels(matrix: Matrix) -> tuple[int, ...]:
    data, form = matrix.data, matrix.format
    return data.data_ptr(), matrix.inputs, form.code, form.group, data.shape[-1] * data.itemsize


class NativeKernels(Kernels):
    panel = PANEL

    def __init__(self, dtype: torch.dtype, variant: str, threads: int) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.variant = f"native-{variant}"
        self._pages = HugePages()
        self._scratch = Scratch({})
        self._c = _module(variant)
        self._c.set_threads(threads)
        suffix = str(dtype).replace("torch.", "_")
        self._tapes = Tapes()
        self._typed: dict[str, Callable[..., None]] = {
            name.removesuffix(suffix): partial(self.call, kernel)
            for name, kernel in vars(self._c).items()
            if callable(kernel)
        }
        self.latent = NativeLatent(dtype, self._typed)

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        if self._tapes.noting is not None:
            self._tapes.noting.append((function, arguments))
        function(*arguments)

    def repeated(self, owner: object, work: Work, stream: Tensor, rows: Rows) -> Tensor:
        if len(stream) > MOST_ROWS:
            return work(stream, rows)
        return self._tapes.run(owner, work, stream, rows)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        return self._pages.take(size).view(dtype).view(shape)

    def _lay_out(self, data: Tensor, *weights: list[Weight]) -> None:
        form, inputs = weights[0][0].format, weights[0][0].inputs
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
        self._tapes = Tapes()
        self._scratch = Scratch(
            {b: self.empty(rows, b.width, dtype=b.dtype).zero_() for b, rows in buffers.items()}
        )

    def add_norm(self, stream: Tensor, delta: Tensor | None, scale: float, norm: Norm) -> Tensor:
        count, width = stream.shape
        out = self._scratch["add_norm", count, width, self.dtype]
        self._typed["add_norm"](
            out.data_ptr(), stream.data_ptr(), *deltas(delta), norm.weight.data_ptr(),
            count, width, scale, norm.eps,
        )  # fmt: skip
        return out

    def linear(self, x: Tensor, matrix: Matrix, name: str = "linear") -> Tensor:
        count, width = x.shape[0], matrix.width
        out = self._scratch[name, count, width, torch.float32]
        part: Matrix | None = matrix
        while part:
            self._typed["linear"](
                out.data_ptr() + 4 * (width - part.width), x.data_ptr(), address(part.bias), count,
                part.outputs, width, *_panels(part),
            )  # fmt: skip
            part = part.after
        return out

    def gated(self, x: Tensor, matrix: Matrix) -> Tensor:
        count = x.shape[0]
        out = self._scratch["gated", count, matrix.outputs, self.dtype]
        self._typed["gated"](
            out.data_ptr(), x.data_ptr(), count, matrix.outputs, matrix.limit, *_panels(matrix)
        )
        return out

    def diagonal(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        stride = out.stride(0) // out.shape[1]
        self._typed["diagonal"](out.data_ptr(), x.data_ptr(), *out.shape, stride, *_panels(matrix))

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        self._typed["gate"](x.data_ptr(), gates.data_ptr(), *x.shape, gates.shape[1])
        return x

    def gated_norm(self, x: Tensor, row: Tensor, norm: Norm, size: int, gate_first: bool) -> Tensor:
        (count, width), stride = x.shape, row.shape[1]
        out = self._scratch["gated_norm", count, width, self.dtype]
        self._typed["gated_norm"](
            out.data_ptr(), x.data_ptr(), row.data_ptr() + 4 * (stride - width),
            norm.weight.data_ptr(), count, width, stride, size, gate_first, norm.eps,
        )  # fmt: skip
        return out

    def recur(self, x: Tensor, scan: Scan, layer: Recurrence, states: States) -> Tensor:
        count, stride = x.shape
        mixed = self._scratch["convolve", count, layer.mixed, torch.float32]
        out = self._scratch["recur", count, layer.values, torch.float32]
        walks = [t.data_ptr() for t in (scan.walks, scan.sources, scan.counts, scan.stops)]
        walks.append(scan.counts.shape[0])
        self._c.convolve(
            mixed.data_ptr(), x.data_ptr(), states.windows.data_ptr(), layer.taps.data_ptr(),
            address(layer.bias), layer.log_decay.data_ptr(), layer.step_bias.data_ptr(), *walks,
            stride, layer.taps.shape[0], *layer.sizes, layer.skip is None,
        )  # fmt: skip
        walk = self._c.scan_float16 if states.h.dtype is torch.float16 else self._c.scan_float32
        walk(
            out.data_ptr(), mixed.data_ptr(), states.h.data_ptr(), address(states.stages),
            address(layer.skip), *walks, *layer.sizes,
        )  # fmt: skip
        return out

    def store(
        self, qkv: Tensor, rows: Rows, heads: Heads, norms: tuple[Norm, Norm] | None, cache: KVCache
    ) -> Tensor:
        norm_weights = [norm.weight.data_ptr() for norm in norms] if norms else (0, 0)
        self._typed["rotate_and_store"](
            qkv.data_ptr(), cache.keys.data_ptr(), cache.values.data_ptr(), cache.rotary.data_ptr(),
            *norm_weights, rows.positions.data_ptr(), rows.slots.data_ptr(), qkv.shape[0],
            heads.queries, heads.kv, heads.dim, cache.block_size, heads.rotary_dim,
            norms[0].eps if norms else 0.0,
        )  # fmt: skip
        return qkv

    def attend(self, q: Tensor, rows: Rows, heads: Heads, cache: KVCache) -> Tensor:
        out = self._scratch["attention", q.shape[0], heads.queries * heads.dim, self.dtype]
        self._typed["attend"](
            out.data_ptr(), q.data_ptr(), cache.keys.data_ptr(), cache.values.data_ptr(),
            rows.last_seen.data_ptr(), rows.tables.data_ptr(), rows.blocks.data_ptr(),
            rows.spans.data_ptr(), rows.spans.shape[0], heads.queries, heads.kv, heads.dim,
            cache.block_size, heads.scale,
        )  # fmt: skip
        return out

    def route(self, logits: Tensor, rows: Rows, routing: Routing) -> tuple[Tensor, Tensor]:
        count, experts = logits.shape
        ids = self._scratch["route", count, routing.top_k, torch.int32]
        shares = self._scratch["route", count, routing.top_k, torch.float32]
        self._typed["route"](
            ids.data_ptr(), shares.data_ptr(), logits.data_ptr(), address(routing.bias),
            address(routing.table), address(routing.load), address(routing.places),
            rows.tokens.data_ptr(), rows.positions.data_ptr(), count, experts, routing.top_k,
            routing.groups, routing.kept_groups, routing.rooted, routing.normalize, routing.scale,
        )  # fmt: skip
        return ids, shares

    def experts(self, x: Tensor, ids: Tensor, shares: Tensor, experts: Experts) -> Tensor:
        count, top_k = ids.shape
        out = self._scratch["experts", count, experts.width, torch.float64]
        self._typed["experts"](
            out.data_ptr(), x.data_ptr(), ids.data_ptr(), shares.data_ptr(), count, top_k,
            experts.held.start, len(experts.held), experts.gate_up.limit, GRID,
            *_panels(experts.gate_up), *_panels(experts.down),
        )  # fmt: skip
        return out

    def best(self, logits: Tensor, first_id: int) -> Tensor:
        out = torch.empty(logits.shape[0], dtype=torch.int64)
        self._c.best(out.data_ptr(), logits.data_ptr(), *logits.shape, first_id)
        return out

    def token_of(self, keys: Tensor) -> Tensor:
        out = torch.empty(keys.shape[1], dtype=torch.int32)
        self._c.token_of(out.data_ptr(), keys.data_ptr(), *keys.shape)
        return out

    def judge(self, picks: Tensor, batch: Batch) -> Verdicts:
        out, rows = torch.empty(3, len(batch.drafts), dtype=torch.int32), batch.rows
        given = (batch.last_known, batch.first_pick, batch.following, batch.drafts)
        tensors = (out, picks, rows.tokens, rows.positions, *given)
        self._c.judge(*map(address, tensors), out.shape[1])
        return Verdicts(*out.unbind())

    def fingerprint(self, stream: Tensor) -> Tensor:
        out = torch.empty(stream.shape[0], dtype=torch.int64)
        self._c.fingerprint(out.data_ptr(), stream.data_ptr(), *stream.shape)
        return out
