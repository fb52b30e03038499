"""Every operation in plain torch: the definition that the tuned back ends are tested against.

Only `recurrent_scan` reads values back from an accelerator to the host.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from collectives.dispatch import GRID
from model.batch import AttentionMetadata, Batch, RecurrentMetadata, Verdicts
from model.kernels.interface import Kernels
from model.kernels.reference.mla import TorchMLAKernels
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
from model.quantization.formats import HostWeight

INT31 = 0x7FFFFFFF
INFINITY_BITS = 0x7F800000
FINGERPRINT_FACTOR = 0x9E3779B1


class TorchKernels(Kernels):
    variant = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, TorchMLAKernels(dtype))

    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: float, norm: Norm) -> Tensor:
        if delta is not None:
            residual += scale * delta.float()
        return _rms_norm(residual, norm).to(self.dtype)

    def linear(self, x: Tensor, weight: PackedWeight, name: str = "linear") -> Tensor:
        y = _product(x, weight) if weight.bias is None else _product(x, weight) + weight.bias
        return torch.cat([y, self.linear(x, weight.next_part)], 1) if weight.next_part else y

    def swiglu(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return _swiglu(x, weight)

    def batched_gemm(self, out: Tensor, x: Tensor, weight: PackedWeight) -> None:
        for block in range(x.shape[1]):
            out[:, block] = _product(x[:, block], weight, block)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x.copy_(x.float() * gates.sigmoid())

    def gated_norm(self, x: Tensor, row: Tensor, norm: Norm, size: int, gate_first: bool) -> Tensor:
        gated = (x * F.silu(row[:, -x.shape[1] :])).unflatten(1, (-1, size))
        squares = (gated if gate_first else x.view_as(gated)).square().mean(2, keepdim=True)
        normed: Tensor = gated * torch.rsqrt(squares + norm.eps)
        return (normed.flatten(1) * norm.weight).to(self.dtype)

    def recurrent_scan(
        self,
        x: Tensor,
        metadata: RecurrentMetadata,
        layer: RecurrentWeights,
        states: RecurrentState,
    ) -> Tensor:
        out, stops = x.new_zeros(len(x), layer.values), metadata.state_writes.tolist()
        columns = (
            metadata.sequences.tolist(),
            metadata.initial_states.tolist(),
            metadata.num_writes.tolist(),
        )
        for (first, staged, stop, _), source, count in zip(*columns, strict=True):
            window = states.conv_state[source].clone()
            h = (
                states.h[source]
                if states.fp32_buffers is None or staged < 0
                else states.fp32_buffers[staged]
            )
            h = h.to(torch.float32, copy=True)
            for end, state, stage, rounds in stops[stop : stop + count]:
                for row in range(first, end):
                    window = torch.cat([window[1:], x[row, None, : window.shape[1]]])
                    h, out[row] = _recur_once(h, window, x[row, window.shape[1] :], layer)
                first = end
                if state >= 0:
                    states.conv_state[state], states.h[state] = window, h
                if states.fp32_buffers is not None and stage >= 0:
                    states.fp32_buffers[stage] = h
                h = h.to(states.h.dtype).float() if rounds else h
        return out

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
        angles = cache.rotary[metadata.positions.clamp(min=0)]
        q, k = _rotate(q, angles), _rotate(k, angles)
        padding = (len(cache.keys) - 1) * cache.block_size
        slots = torch.where(metadata.positions < 0, padding, metadata.slot_mapping)
        block, offset = slots // cache.block_size, slots % cache.block_size
        cache.keys[block, :, offset] = k.to(self.dtype)
        cache.values[block, :, offset] = v.to(self.dtype)
        return q

    def attend(
        self, q: Tensor, metadata: AttentionMetadata, heads: AttentionConfig, cache: KVCache
    ) -> Tensor:
        out = torch.zeros_like(q)
        for run in metadata.sequences:
            mine = slice(run.rows.start, run.rows.stop)
            table = metadata.block_tables[run.block_table.start : run.block_table.stop]
            length = len(run.block_table) * cache.block_size
            seen = torch.arange(length, device=self.device) <= metadata.last_visible[mine, None]
            # Slots that were never written may hold anything, and 0 * NaN is NaN.
            keys, values = (
                pages[table].transpose(0, 1).flatten(1, 2).float().where(seen.any(0)[:, None], 0)
                for pages in (cache.keys, cache.values)
            )
            queries = q[mine].unflatten(1, (heads.num_kv_heads, -1))
            scores = torch.einsum("rhgd,htd->hgrt", queries, keys) * heads.scale
            weights = scores.where(seen, -torch.inf).softmax(-1).where(seen, 0)
            out[mine] = torch.einsum("hgrt,htd->rhgd", weights, values).flatten(1, 2)
        return out.flatten(1).to(self.dtype)

    def route(
        self, logits: Tensor, metadata: AttentionMetadata, routing: Routing
    ) -> tuple[Tensor, Tensor]:
        if routing.bias is None and routing.hash_table is None:
            ids = _largest(logits, routing.top_k)
            routing_weights = logits.gather(1, ids).softmax(1)
            if not routing.normalize:
                routing_weights = logits.softmax(1).gather(1, ids)
        else:
            scores = F.softplus(logits).sqrt() if routing.sqrt_softplus else logits.sigmoid()
            ids = _chosen(scores, metadata, routing)
            routing_weights = scores.gather(1, ids)
            if routing.normalize:
                routing_weights = routing_weights / (routing_weights.sum(1, keepdim=True) + 1e-20)
        live = metadata.positions[:, None] >= 0
        if routing.expert_load is not None:
            routing.expert_load.index_add_(0, ids.flatten(), live.expand_as(ids).flatten().long())
        ids = ids if routing.expert_map is None else routing.expert_map[ids]
        return ids.where(live, -1).int(), (routing_weights * routing.scale).where(live, 0)

    def experts(self, x: Tensor, ids: Tensor, routing_weights: Tensor, experts: Experts) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float64)
        for index, expert in enumerate(experts.shard):
            chosen = ids == expert
            # Finding the rows that chose it is a read, which is free only on the host.
            rows = chosen.any(1).nonzero()[:, 0] if x.is_cpu else slice(None)
            y = _product(_swiglu(x[rows], experts.gate_up, index), experts.down, index)
            y *= routing_weights.where(chosen, 0).sum(1, keepdim=True)[rows]
            y = y.where(chosen.any(1, keepdim=True)[rows], 0)
            total[rows] += (y.double() / GRID).round() * GRID
        return total

    def local_argmax(self, logits: Tensor, first_id: int) -> Tensor:
        bits = (logits + 0.0).view(torch.int32).where(logits.isfinite(), INFINITY_BITS).long()
        order = bits ^ ((bits >> 31) & INT31)
        ids = torch.arange(logits.shape[1], device=self.device) + first_id
        return (order * 2**32 + (INT31 - ids)).amax(1)

    def global_argmax(self, keys: Tensor) -> Tensor:
        return token_from_keys(keys)

    def fingerprint(self, residual: Tensor) -> Tensor:
        odd = 2 * torch.arange(residual.shape[1], device=self.device) + 1
        words = residual.view(torch.int32).long() & 0xFFFFFFFF
        hashes = (words * (odd * FINGERPRINT_FACTOR & INT31)).sum(1) & (2**63 - 1)
        return hashes.where(residual.isfinite().all(1), -1)

    def accept_drafts(self, sampled_tokens: Tensor, batch: Batch) -> Verdicts:
        tokens = batch.metadata.tokens
        ahead = torch.arange(batch.max_drafts + 1, device=self.device)
        picked = sampled_tokens[
            (batch.first_logits_index[:, None] + ahead).clamp(0, len(sampled_tokens) - 1)
        ]
        drafted = tokens[(batch.last_known_row[:, None] + 1 + ahead).clamp(max=len(tokens) - 1)]
        accepted = ((picked == drafted) & (ahead < batch.num_drafts[:, None])).cumprod(1).sum(1)
        next_token = picked.gather(1, accepted[:, None])[:, 0]
        return Verdicts(
            accepted.int(),
            next_token.where(batch.first_logits_index >= 0, batch.next_prompt_token),
            batch.metadata.positions[batch.last_known_row] + 1 + accepted.int(),
        )


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def _product(x: Tensor, weight: PackedWeight, index: int | None = None) -> Tensor:
    data = weight.data if index is None else weight.data[index]
    return F.linear(
        x, HostWeight(data, weight.in_features, weight.format).dequantize().to(x.dtype)
    ).float()


def _swiglu(x: Tensor, weight: PackedWeight, index: int | None = None) -> Tensor:
    gate, up = _product(x, weight, index).clamp(max=weight.swiglu_limit).chunk(2, 1)
    return (F.silu(gate) * up.clamp(min=-weight.swiglu_limit)).to(x.dtype)


def _chosen(scores: Tensor, metadata: AttentionMetadata, routing: Routing) -> Tensor:
    if routing.hash_table is not None:
        return routing.hash_table[metadata.tokens].long()
    assert routing.bias is not None
    choice = (scores + routing.bias).unflatten(1, (routing.num_groups, -1))
    if routing.top_k_groups < routing.num_groups:
        strength = choice.topk(2).values.sum(2)
        kept = torch.zeros_like(strength, dtype=torch.bool)
        kept.scatter_(1, _largest(strength, routing.top_k_groups), True)
        choice = choice.where(kept[:, :, None], -torch.inf)
    return _largest(choice.flatten(1), routing.top_k)


def _recur_once(
    h: Tensor, window: Tensor, gates: Tensor, layer: RecurrentWeights
) -> tuple[Tensor, Tensor]:
    """The state after one row, and that row's output."""
    mixed = F.silu(
        (window * layer.conv_weight).sum(0) + (0 if layer.conv_bias is None else layer.conv_bias)
    )
    qk, v = mixed[: -layer.values], mixed[-layer.values :].view(layer.heads, 1, -1)
    qk = qk.view(2, -1, layer.key_dim, 1).repeat_interleave(layer.heads // layer.key_heads, 1)
    step = F.softplus(gates[: layer.heads] + layer.step_bias)[:, None, None]
    h = h * (step * layer.log_decay[:, None, None]).exp()
    if layer.skip is not None:
        h = h + qk[1] * step * v
        return h, ((qk[0] * h).sum(1) + layer.skip[:, None] * v[:, 0]).flatten()
    q, k = qk * torch.rsqrt(qk.square().sum(2, keepdim=True) + 1e-6)
    rate = gates[layer.heads : 2 * layer.heads, None, None].sigmoid()
    h = h + k * rate * (v - (k * h).sum(1, keepdim=True))
    return h, (q * h).sum(1).flatten() * layer.key_dim**-0.5


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, 2)
    half = cos.shape[2]
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], 2)


def _largest(values: Tensor, count: int) -> Tensor:
    return values.sort(dim=1, descending=True, stable=True).indices[:, :count]


def token_from_keys(keys: Tensor) -> Tensor:
    top = keys.amax(0)
    return (INT31 - (top & INT31)).where(top < INFINITY_BITS << 32, -1).int()
