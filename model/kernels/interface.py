"""The operations that model code is written against. Every back end implements all of them.

The residual stream and all sums are float32. Only the inputs of GEMMs and the KV cache have the
model's dtype, and the cache may be FP8 instead. A back end may reuse its output buffers, so a
result is valid only until the same operation next runs with the same width.

`reference/` defines each operation's mathematics in plain torch. The tuned back ends must agree
with it, and must also give a row the same bits whatever else is in the batch. In a bfloat16 model,
they may round the inputs of an integer or FP4 weight to int8, with a scale for each group of a row.

Given an `Alarm`, a tuned back end compares the caches and states that it reads with their sums, and
checks attention's products and the recurrent scan. A wrong sum raises the alarm in at least one row
of its sequence that no verdict rejects.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lockstep.collectives.dispatch import MAX_CHECKED_SUM, RowCopier
from lockstep.model.batch import AttentionMetadata, Batch, RecurrentMetadata, Verdicts
from lockstep.model.kernels.mla_interface import MLAKernels
from lockstep.model.kernels.packing import Packer
from lockstep.model.kernels.returns import ReturnPacker
from lockstep.model.kernels.sampling_types import SamplingTables
from lockstep.model.kernels.types import (
    Alarm,
    AttentionConfig,
    Buffer,
    ExpertChecks,
    Experts,
    ExpertSum,
    KnownRows,
    KVCache,
    LayerEvidence,
    Norm,
    PackedWeight,
    RecurrentState,
    RecurrentWeights,
    RouterOutput,
    Routing,
    RowScale,
)

# Runs a stack of layers on the residual stream, and returns the hidden states.
Forward = Callable[[Tensor, AttentionMetadata], Tensor]


class EvidenceKernels(ABC):
    """The operations that collect evidence for the cross-check. They skip masked rows."""

    @abstractmethod
    def fingerprint(
        self,
        evidence: LayerEvidence,
        positions: Tensor,
        residual: Tensor,
        normed: Tensor,
        router: RouterOutput | None = None,
    ) -> None:
        """Hash each row of these tensors into the evidence. Any one changed value changes it.

        With `router`, also mark the rows that went to an expert which missed its known answer.
        """

    @abstractmethod
    def checksum(
        self, evidence: LayerEvidence, positions: Tensor, sums: Tensor, limit: float, sent: bool
    ) -> None:
        """Add a linear checksum of each row of `sums` to the evidence, as SENT or as RECEIVED.

        A value that is not a multiple of GRID, or not below `limit`, marks a sent row as INEXACT,
        and spoils the checksum of a received one.
        """

    @abstractmethod
    def check_rows(self, table: KnownRows, indexes: Tensor, wrong: Tensor, places: Tensor) -> None:
        """Hash the table's row `indexes[i]`, and write 1 to `wrong[places[i]]` if it has changed.

        A negative index is skipped. Any one changed word changes the hash.
        """

    @abstractmethod
    def compare(
        self, table: Tensor, rows: Tensor, first: Tensor, second: Tensor, code: int
    ) -> None:
        """Raise ALARM to `code` in the table's row `rows[i]`, if `first[i]` is not `second[i]`.

        Both hold integers, and `first` may be several such tensors end to end.
        """

    @abstractmethod
    def sum_by_sequence(
        self, rows: Tensor, metadata: AttentionMetadata, verdicts: Verdicts
    ) -> Tensor:
        """Sum the evidence of each sequence's rows, up to its new length. ALARM takes the largest.

        That leaves out rejected drafts. No token depends on them, so they must not fail a request.
        """


class BufferGuards:
    """Guards the buffers between kernels, and has the cheap operations that write them run twice.

    The native back end does both, and Triton the second. This class only keeps the alarm.
    """

    alarm: Alarm | None = None

    def begin(self, residual: Tensor) -> None:
        """Begin a step that writes to this residual, and forget any that was left unfinished."""
        self.alarm = None

    def report_to(self, alarm: Alarm) -> None:
        """Raise this alarm if a row that kernels write from now on is wrong, or changes in use."""
        self.alarm = alarm

    def add(self, rows: Tensor) -> None:
        """Guard a contiguous tensor that no kernel has written, as it is now."""

    def release(self, rows: Tensor) -> None:
        """Check a contiguous tensor and stop guarding it. Do so before torch writes to it."""

    def end(self) -> None:
        """Check all buffers, and stop guarding."""
        self.alarm = None


class SamplingKernels(ABC):
    """The operations on logits of the whole vocabulary. `settings` is [rows, Setting]."""

    @abstractmethod
    def process_logits(self, logits: Tensor, settings: Tensor, tables: SamplingTables) -> Tensor:
        """Return the logits after bias and penalties, with -inf where a mask forbids the token."""

    @abstractmethod
    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """Draw a token from each row. Logits of NaN or +inf give any token, or -1.

        min_p, top_k and then top_p decide which tokens are kept, and ties keep the lowest ids. The
        result is the kept token with the largest weight / noise, where the noise is exponentially
        distributed and follows from the row's noise keys and the token's id alone. That is the
        argmax of logit / temperature + Gumbel noise.
        """

    @abstractmethod
    def temper(self, logits: Tensor, settings: Tensor) -> Tensor:
        """Return the logits of the distribution that `sample` draws from.

        They are (logit - largest logit) / temperature, and -inf for the tokens that min_p, top_k
        or top_p drop. A temperature of 0 counts as 1, and drops none.
        """

    @abstractmethod
    def score_tokens(self, logits: Tensor, tokens: Tensor, num_top: int) -> Tensor:
        """Return the `Score` values of each row's token, with `num_top` top keys: at least one."""


class Kernels(Packer, ABC):
    """A back end: the operations below, and from `Packer` the way it stores weights."""

    variant: str  # Names the implementation. Bits are the same only within one variant.
    checks_rows = True  # Whether it heeds an `Alarm`.
    capturable = False  # Whether its launches can be captured in a CUDA graph.

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        mla: MLAKernels,
        evidence: EvidenceKernels,
        sampling: SamplingKernels,
        guards: BufferGuards,
    ) -> None:
        super().__init__(device, dtype)
        self.guards = guards
        self.mla = mla
        self.evidence = evidence
        self.sampling = sampling

    @abstractmethod
    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: float, norm: Norm) -> Tensor:
        """Add `scale * delta` to the residual in place, and return the residual's RMS norm."""

    @abstractmethod
    def linear(self, x: Tensor, weight: PackedWeight, name: str = "linear") -> Tensor:
        """Multiply by `weight` and add its bias, in float32.

        A result that has to outlast another of the same width needs a `name` of its own.
        """

    @abstractmethod
    def gate_up(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """Run an MLP's first projections and its activation, for a weight from `pack_gate_up`."""

    @abstractmethod
    def batched_gemm(self, out: Tensor, x: Tensor, weight: PackedWeight) -> None:
        """Multiply each group of a row by its own matrix, for a weight from `pack_batched`.

        `x` and `out` are [rows, groups, features]. `out` may be a slice of the last dimension.
        """

    @abstractmethod
    def sum_outputs(self, weight: PackedWeight) -> Tensor:
        """Return the weight's `KnownAnswers.output_sums`, which are empty if no GEMM reads them."""

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """Scale `x` in place by the sigmoids of `gates`: one for each value, or for each row."""

    @abstractmethod
    def scale_columns(self, x: Tensor, columns: range, positions: Tensor, scale: RowScale) -> None:
        """Scale those columns of the float32 rows `x` in place."""

    @abstractmethod
    def gated_norm(
        self, x: Tensor, row: Tensor, norm: Norm, size: int, gate_first: bool, silu: bool = True
    ) -> Tensor:
        """Multiply `x` by the SiLU of `row`'s last values, and normalise it in groups of `size`.

        Each group's scale is measured after the gate if `gate_first`, and otherwise before it.
        Without `silu`, the gate is a sigmoid.
        """

    @abstractmethod
    def recurrent_scan(
        self,
        x: Tensor,
        metadata: RecurrentMetadata,
        layer: RecurrentWeights,
        states: RecurrentState,
        alarm: Alarm | None = None,
        steps: Tensor | None = None,
    ) -> Tensor:
        """Run each sequence's rows through a recurrent layer, saving state at each state write.

        After the convolution, row t has a query q, a key k, a value v, a decay and a rate for each
        head. The recurrence is `h = decay * h + k u^T`, with output `q . h`. It is computed in
        chunks that begin at the multiples of SCAN_CHUNK in the sequence, wherever a step begins.
        Let h be as it was at the chunk's start, g[t] the product of the chunk's decays through
        row t, and d[j, t] that of the decays after row j through row t. Then:

            u[t] = rate[t] * v[t], for Mamba-2
            u[t] = rate[t] * (v[t] - g[t] k[t] . h - sum(d[j, t] (k[t] . k[j]) u[j] for j < t))
            out[t] = g[t] q[t] . h + sum(d[j, t] (q[t] . k[j]) u[j] for j <= t)

        Mamba-2 adds `skip * v[t]` to the output. Only a chunk's last row t changes h, to
        `g[t] h + sum(d[j, t] k[j] u[j]^T for j <= t)`. Nothing reaches a row from a later one or
        from a stale row of the open chunk, even if that is not finite.

        With a decay for each channel of a key, g and d are vectors, which scale q or k before each
        product. If `steps` is given, it has the time steps, and `x` is without them.
        """

    @abstractmethod
    def store_kv(
        self,
        qkv: Tensor,
        metadata: AttentionMetadata,
        heads: AttentionConfig,
        norms: tuple[Norm, Norm] | None,
        cache: KVCache,
    ) -> Tensor:
        """Normalise queries and keys, apply RoPE, and write keys and values to the cache.

        A value that is not finite is cached as 0, and its key as NaN. It then reaches only the rows
        that attend to it, where otherwise a weight of 0 would carry it to earlier rows too.

        Returns the queries, in the form that this back end's `attend` takes.
        """

    @abstractmethod
    def attend(
        self,
        q: Tensor,
        metadata: AttentionMetadata,
        heads: AttentionConfig,
        cache: KVCache,
        sinks: Tensor | None = None,
        alarm: Alarm | None = None,
    ) -> Tensor:
        """Run grouped-query attention over the paged KV cache, with optional `sinks` by head."""

    @abstractmethod
    def route(
        self, logits: Tensor, metadata: AttentionMetadata, routing: Routing
    ) -> tuple[Tensor, Tensor]:
        """Return each row's expert ids and routing weights. Ties go to the lowest expert."""

    @abstractmethod
    def experts(self, x: Tensor, ids: Tensor, routing_weights: Tensor, experts: Experts) -> Tensor:
        """Return this rank's part of each row's sum over experts, in float64 multiples of GRID."""

    @abstractmethod
    def expert_outputs(self, x: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        """Return each choice's output, as [rows, top_k * hidden size] in the model's dtype.

        Those of other ranks' experts are left unwritten.
        """

    @abstractmethod
    def weigh_outputs(
        self, outputs: Tensor, ids: Tensor, routing_weights: Tensor, experts: Experts
    ) -> Tensor:
        """Return each row's whole sum over experts, from all ranks' `expert_outputs` for it."""

    @abstractmethod
    def pack_shard(self, packed: Tensor, shard: Tensor) -> None:
        """Write each row of `shard` to that row of bytes, behind SHARD_HEADER with its checksum.

        The rows of `shard` may lie any distance apart.
        """

    @abstractmethod
    def unpack_shards(
        self, out: Tensor, packed: Tensor, columns: tuple[range, ...], own: int
    ) -> None:
        """Write each shard of `packed`, which is [shards, rows, bytes], to its columns of `out`.

        A wrong checksum raises the guards' alarm, with `LayerField.SENT` added to its code if the
        shard is number `own`, and otherwise `LayerField.RECEIVED`.
        """

    @abstractmethod
    def local_argmax(self, logits: Tensor, first_id: int) -> Tensor:
        """Pack each row's largest logit and its token id into one int64 key.

        The largest key is the largest logit with the lowest id, also across shards of the LM head.
        A logit that is not finite counts as +inf.
        """

    @abstractmethod
    def global_argmax(self, keys: Tensor, vocab_size: int) -> Tensor:
        """Return each row's token from all ranks' keys, or -1 where a logit was not finite.

        A key that was damaged so that it names no token gives -1 too.
        """

    @abstractmethod
    def accept_drafts(self, sampled_tokens: Tensor, batch: Batch) -> Verdicts:
        """Accept each sequence's drafts while each equals the token sampled in the row before."""

    def patch_inputs(
        self, inputs: Tensor, patches: Tensor, results: Tensor, tables: Tensor, block_size: int
    ) -> None:
        """Complete `inputs` from the last step's `results`. `patches` is [Patch, count]."""
        target, source, base, bound, table = patches
        value = base + results[source].clamp(min=0).minimum(bound)
        block = tables[(table + value // block_size).where(table >= 0, 0)]
        inputs[target.long()] = (block * block_size + value % block_size).where(table >= 0, value)

    # The operations below are made of those above. A back end may fuse each into fewer.

    def checked_experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, checks: ExpertChecks
    ) -> Tensor:
        """Do what `experts` does, and collect the evidence."""
        sums, evidence = self.experts(x, ids, weights, experts), checks.evidence
        router = RouterOutput(checks.router_logits, ids, weights)
        self.evidence.fingerprint(evidence, checks.positions, checks.residual, x, router)
        self.evidence.checksum(evidence, checks.positions, sums, checks.sent_limit, sent=True)
        return sums

    def settle(self, output: ExpertSum) -> Tensor:
        """Take any checksum that is due, and return the whole output."""
        self.guards.add(output.total)
        self.check_received(output)
        if output.shared is not None:
            self.rewrite(output.total, output.total.add_, output.shared)
        return output.total

    def check_received(self, output: ExpertSum) -> None:
        if output.received:
            arguments = output.received, output.positions, output.total, MAX_CHECKED_SUM
            self.evidence.checksum(*arguments, sent=False)

    def rewrite(self, rows: Tensor, function: Callable[..., object], *arguments: object) -> None:
        """Call a function of torch's that writes to `rows`, and guard what it has written."""
        self.guards.release(rows)
        self.call(function, *arguments)
        self.guards.add(rows)

    def copy_rows(self, out: Tensor, x: Tensor, rows: Tensor) -> None:
        """Write those rows of `x` to the first of `out`."""
        self.call(partial(torch.index_select, out=out[: len(rows)]), x, 0, rows)

    def settle_and_norm(
        self, residual: Tensor, output: ExpertSum, scale: float, norm: Norm
    ) -> Tensor:
        return self.add_norm(residual, self.settle(output), scale, norm)

    def row_copier(self) -> RowCopier:
        return RowCopier(self.call)

    def return_packer(self) -> ReturnPacker:
        return ReturnPacker(self.evidence.check_rows)

    # The defaults below suit a back end that neither reuses buffers nor replays calls.

    def buffer(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Return a tensor for a result, valid until the next one of that name and width."""
        return torch.empty(rows, width, dtype=dtype, device=self.device)

    def reserve(self, buffers: dict[Buffer, int]) -> None:
        """Allocate that many rows for each buffer, if this back end reuses buffers."""

    def run_recorded(
        self, owner: object, forward: Forward, residual: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        """Run `forward`. A back end may record its calls once for each shape, and replay them.

        So `forward` may do nothing to a tensor except through this object.
        """
        return forward(residual, metadata)

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        """Call a function that works in place, such as a collective, so that it is recorded too."""
        function(*arguments)
