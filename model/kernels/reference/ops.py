"""Every operation in plain torch: the definition that the tuned back ends are tested against.

Only `recurrent_scan` reads values back from an accelerator to the host.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.collectives.dispatch import GRID
from lockstep.model.batch import AttentionMetadata, Batch, RecurrentMetadata, Verdicts
from lockstep.model.evidence.fields import LayerField
from lockstep.model.kernels.interface import BufferGuards, Kernels
from lockstep.model.kernels.kv_cache import from_cache, to_cache
from lockstep.model.kernels.reference.evidence import (
    TorchEvidenceKernels,
    check_known_answer,
    shard_checksums,
)
from lockstep.model.kernels.reference.keys import best_tokens, to_keys
from lockstep.model.kernels.reference.mla import TorchMLAKernels
from lockstep.model.kernels.reference.recurrent import recurrent_scan
from lockstep.model.kernels.reference.sampling import TorchSamplingKernels
from lockstep.model.kernels.types import (
    SHARD_HEADER,
    Alarm,
    AlarmWord,
    AttentionConfig,
    Experts,
    KVCache,
    Norm,
    PackedWeight,
    RecurrentState,
    RecurrentWeights,
    Routing,
    RowScale,
)
from lockstep.model.quantization.formats import HostWeight

# The largest value that the KV cache takes as it is. bfloat16 rounds larger ones to infinity.
MAX_CACHED_VALUE = 3.3e38


class TorchKernels(Kernels):
    """The reference back end. It is slow, and its bits can depend on the batch."""

    variant = "torch"
    checks_rows = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(
            device,
            dtype,
            TorchMLAKernels(dtype),
            TorchEvidenceKernels(),
            TorchSamplingKernels(),
            BufferGuards(),
        )

    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: float, norm: Norm) -> Tensor:
        if delta is not None:
            residual += scale * delta.float()
        return _rms_norm(residual, norm).to(self.dtype)

    def linear(self, x: Tensor, weight: PackedWeight, name: str = "linear") -> Tensor:
        y = _gemm(x, weight)
        return torch.cat([y, self.linear(x, weight.next_part)], 1) if weight.next_part else y

    def gate_up(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return _gate_up(x, weight)

    def batched_gemm(self, out: Tensor, x: Tensor, weight: PackedWeight) -> None:
        for matrix in range(x.shape[1]):
            out[:, matrix] = _gemm(x[:, matrix], weight, matrix)

    def sum_outputs(self, weight: PackedWeight) -> Tensor:
        return torch.empty(0, device=self.device)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x.copy_(x.float() * gates.sigmoid())

    def scale_columns(self, x: Tensor, columns: range, positions: Tensor, scale: RowScale) -> None:
        periods = (positions.clamp(min=0) // scale.period).float()[:, None]
        x[:, columns.start : columns.stop] *= scale.base + scale.growth * periods.log1p()

    def gated_norm(
        self, x: Tensor, row: Tensor, norm: Norm, size: int, gate_first: bool, silu: bool = True
    ) -> Tensor:
        gate = F.silu if silu else F.sigmoid
        gated = (x * gate(row[:, -x.shape[1] :])).unflatten(1, (-1, size))
        squares = (gated if gate_first else x.view_as(gated)).square().mean(2, keepdim=True)
        normed: Tensor = gated * torch.rsqrt(squares + norm.eps)
        return (normed.flatten(1) * norm.weight).to(self.dtype)

    def recurrent_scan(
        self,
        x: Tensor,
        metadata: RecurrentMetadata,
        layer: RecurrentWeights,
        states: RecurrentState,
        alarm: Alarm | None = None,
        steps: Tensor | None = None,
    ) -> Tensor:
        if steps is not None:
            channels, rates = x.tensor_split([layer.conv_weight.shape[1]], 1)
            x = torch.cat([channels, steps, rates], 1)
        return recurrent_scan(x, metadata, layer, states)

    def store_kv(
        self,
        qkv: Tensor,
        metadata: AttentionMetadata,
        heads: AttentionConfig,
        norms: tuple[Norm, Norm] | None,
        cache: KVCache,
    ) -> Tensor:
        q, k, v = qkv.view(len(qkv), -1, heads.head_dim).split(
            [heads.num_heads, heads.num_kv_heads, heads.num_kv_heads], 1
        )
        if norms:
            q, k = _rms_norm(q, norms[0]), _rms_norm(k, norms[1])
        cos_sin = cache.rotary[metadata.positions.clamp(min=0)]
        q, k = _apply_rope(q, cos_sin), _apply_rope(k, cos_sin)
        padding = (len(cache.keys) - 1) * cache.block_size
        slots = torch.where(metadata.positions < 0, padding, metadata.slot_mapping)
        block, offset = slots // cache.block_size, slots % cache.block_size
        is_finite = v.abs() < MAX_CACHED_VALUE
        k, v = k.where(is_finite, torch.nan), v.where(is_finite, 0)
        cache.keys[block, :, offset] = to_cache(k / cache.key_scale, cache.keys.dtype)
        cache.values[block, :, offset] = to_cache(v / cache.value_scale, cache.values.dtype)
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
        out = torch.zeros_like(q)
        for first, count, table, num_blocks in metadata.sequences.tolist():
            rows, length = slice(first, first + count), num_blocks * cache.block_size
            block_table = metadata.block_tables[table : table + num_blocks]
            age = metadata.last_visible[rows, None] - torch.arange(length, device=self.device)
            visible = (age >= 0) & (age < (heads.window or length))
            # Slots that were never written may hold anything, and 0 * NaN is NaN, so they are
            # zeroed.
            keys, values = (
                (from_cache(pages[block_table]) * scale)
                .transpose(0, 1)
                .flatten(1, 2)
                .where(visible.any(0)[:, None], 0)
                for pages, scale in (
                    (cache.keys, cache.key_scale),
                    (cache.values, cache.value_scale),
                )
            )
            queries = q[rows].unflatten(1, (heads.num_kv_heads, -1))
            scores = torch.einsum("rhgd,htd->hgrt", queries, keys) * heads.scale
            scores = scores.where(visible, -torch.inf)
            if sinks is not None:
                by_row = sinks.view(heads.num_kv_heads, -1, 1, 1).expand_as(scores[..., :1])
                scores = torch.cat([scores, by_row], 3)
            weights = scores.softmax(-1)[..., :length].where(visible, 0)
            out[rows] = torch.einsum("hgrt,htd->rhgd", weights, values).flatten(1, 2)
        return out.flatten(1).to(self.dtype)

    def route(
        self, logits: Tensor, metadata: AttentionMetadata, routing: Routing
    ) -> tuple[Tensor, Tensor]:
        if routing.bias is None and routing.hash_table is None:
            ids = _top_k_indices(logits, routing.top_k)
            routing_weights = logits.gather(1, ids).softmax(1)
            if not routing.normalize:
                routing_weights = logits.softmax(1).gather(1, ids)
        else:
            scores = F.softplus(logits).sqrt() if routing.sqrt_softplus else logits.sigmoid()
            ids = _select_experts(scores, metadata, routing)
            routing_weights = scores.gather(1, ids)
            if routing.normalize:
                routing_weights = routing_weights / (routing_weights.sum(1, keepdim=True) + 1e-20)
        is_real_row = metadata.positions[:, None] >= 0
        if routing.expert_load is not None:
            routing.expert_load.index_add_(
                0, ids.flatten(), is_real_row.expand_as(ids).flatten().long()
            )
        if (table := routing.expert_map) is not None:
            ids = table[ids, (metadata.tokens + metadata.positions)[:, None] % table.shape[1]]
        return ids.where(is_real_row, -1).int(), (routing_weights * routing.scale).where(
            is_real_row, 0
        )

    def experts(self, x: Tensor, ids: Tensor, routing_weights: Tensor, experts: Experts) -> Tensor:
        is_local = (ids >= experts.shard.start) & (ids < experts.shard.stop)
        outputs = self.expert_outputs(x, ids, experts)
        return self.weigh_outputs(outputs, ids.where(is_local, -1), routing_weights, experts)

    def expert_outputs(self, x: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        outputs = x.new_zeros(*ids.shape, experts.hidden_size)
        for index, expert in enumerate(experts.shard):
            chosen = ids == expert
            # Listing the expert's rows reads values back to the host, which is free only on a CPU.
            rows = chosen.any(1).nonzero()[:, 0] if x.is_cpu else slice(None)
            y = _gemm(_gate_up(x[rows], experts.gate_up, index), experts.down, index)
            outputs[rows] = y.to(self.dtype)[:, None].where(chosen[rows, :, None], outputs[rows])
        return outputs.flatten(1)

    def weigh_outputs(
        self, outputs: Tensor, ids: Tensor, routing_weights: Tensor, experts: Experts
    ) -> Tensor:
        total = outputs.new_zeros(len(ids), experts.hidden_size, dtype=torch.float64)
        for k, output in enumerate(outputs.view(*ids.shape, -1).unbind(1)):
            weighted = (output.float() * routing_weights[:, k, None]).where(ids[:, k, None] >= 0, 0)
            total += (weighted.double() / GRID).round() * GRID
        return total

    def pack_shard(self, packed: Tensor, shard: Tensor) -> None:
        packed[:, SHARD_HEADER:].view(shard.dtype)[:, : shard.shape[1]] = shard
        packed.view(torch.int64)[:, 0] = shard_checksums(shard)

    def unpack_shards(
        self, out: Tensor, packed: Tensor, columns: tuple[range, ...], own: int
    ) -> None:
        for index, (rows, span) in enumerate(zip(packed, columns, strict=True)):
            shard = out[:, span.start : span.stop]
            shard.copy_(rows[:, SHARD_HEADER:].view(out.dtype)[:, : len(span)])
            if alarm := self.guards.alarm:
                is_wrong = rows.view(torch.int64)[:, 0] != shard_checksums(shard)
                part = LayerField.SENT if index == own else LayerField.RECEIVED
                alarm.rows[: len(out), 0].clamp_(is_wrong * (alarm.words[AlarmWord.CODE] + part))

    def local_argmax(self, logits: Tensor, first_id: int) -> Tensor:
        return to_keys(logits.where(logits.isfinite(), torch.inf), first_id).amax(1)

    def global_argmax(self, keys: Tensor, vocab_size: int) -> Tensor:
        return best_tokens(keys, vocab_size)

    def accept_drafts(self, sampled_tokens: Tensor, batch: Batch) -> Verdicts:
        tokens = batch.metadata.tokens
        offsets = torch.arange(batch.max_drafts + 1, device=self.device)
        logits_indices = batch.first_logits_index[:, None] + offsets
        sampled = sampled_tokens[logits_indices.clamp(0, len(sampled_tokens) - 1)]
        drafted = tokens[(batch.last_known_row[:, None] + 1 + offsets).clamp(max=len(tokens) - 1)]
        accepted = ((sampled == drafted) & (offsets < batch.num_drafts[:, None])).cumprod(1).sum(1)
        next_token = sampled.gather(1, accepted[:, None])[:, 0]
        return Verdicts(
            accepted.int(),
            next_token.where(batch.first_logits_index >= 0, batch.next_prompt_token),
            batch.metadata.positions[batch.last_known_row] + 1 + accepted.int(),
        )


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def _gemm(x: Tensor, weight: PackedWeight, index: int | None = None) -> Tensor:
    """Multiply `x` by a weight, or by its `index`-th matrix, and return float32."""
    data, bias = weight.data, weight.bias
    if index is not None:
        data, bias = data[index], None if bias is None else bias[index]
    if weight.known:
        check_known_answer(weight.known, index or 0, data, bias)
    matrix = HostWeight(data, weight.in_features, weight.format).dequantize()
    y = F.linear(x, matrix.to(x.dtype)).float()
    return y if bias is None else y + bias


def _gate_up(x: Tensor, weight: PackedWeight, index: int | None = None) -> Tensor:
    assert weight.activation
    y, (gated, limit, alpha, up_offset) = _gemm(x, weight, index), weight.activation
    if not gated:
        return y.relu().square().to(x.dtype)
    gate, up = y.clamp(max=limit).chunk(2, 1)
    return (F.silu(alpha * gate) / alpha * (up.clamp(min=-limit) + up_offset)).to(x.dtype)


def _select_experts(scores: Tensor, metadata: AttentionMetadata, routing: Routing) -> Tensor:
    """Return each row's expert ids, for routing with a hash table or a bias."""
    if routing.hash_table is not None:
        return routing.hash_table[metadata.tokens].long().clamp(0, scores.shape[1] - 1)
    assert routing.bias is not None
    biased_scores = (scores + routing.bias).unflatten(1, (routing.num_groups, -1))
    if routing.top_k_groups < routing.num_groups:
        group_scores = biased_scores.topk(2).values.sum(2)
        kept = torch.zeros_like(group_scores, dtype=torch.bool)
        kept.scatter_(1, _top_k_indices(group_scores, routing.top_k_groups), True)
        biased_scores = biased_scores.where(kept[:, :, None], -torch.inf)
    return _top_k_indices(biased_scores.flatten(1), routing.top_k)


def _apply_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, 2)
    half = cos.shape[2]
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], 2)


def _top_k_indices(values: Tensor, count: int) -> Tensor:
    return values.sort(dim=1, descending=True, stable=True).indices[:, :count]
