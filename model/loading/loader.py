"""Turns a checkpoint's named tensors into this rank's layers. Families are written with it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from tqdm import tqdm

from lockstep.collectives.dispatch import AllGatherDispatcher, AllReduceDispatcher, ExpertDispatcher
from lockstep.collectives.expert_placement import balanced_placement, copy_table, shard_range
from lockstep.collectives.group import Group
from lockstep.model.config import mlp_slice_size, num_mlp_slices
from lockstep.model.errors import ModelError
from lockstep.model.kernels.kv_cache import FP8_CACHE
from lockstep.model.kernels.types import (
    SWIGLU,
    Activation,
    AttentionConfig,
    Experts,
    PackedWeight,
    RecurrentWeights,
    Routing,
)
from lockstep.model.layers.attention import Attention
from lockstep.model.layers.base import Mixer
from lockstep.model.layers.embedding import Embedding, LMHead
from lockstep.model.layers.moe import MLP, MoE
from lockstep.model.layers.parallel import Gather, ParallelLinear
from lockstep.model.layers.stack import Layer, Stack
from lockstep.model.loading.finite import MAX_WEIGHT, value_fault
from lockstep.model.loading.weight_reader import Config_co, WeightReader, WeightSlice
from lockstep.model.quantization.formats import HostWeight, WeightFormat
from lockstep.model.quantization.readers import (
    read_cache_scale,
)
from lockstep.model.sharding import HeadShards, Shard, shard_heads, shard_outputs, shard_units

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"


@dataclass
class Loader(WeightReader[Config_co]):
    """Builds the parts of a decoder, with this rank's shard of each."""

    group: Group
    progress: bool = False  # Whether to show a progress bar.
    # From an expert profile: the rows that each expert took, for each MoE layer yet to be built.
    expert_loads: Iterator[list[int]] = field(default_factory=lambda: iter(()))
    num_redundant_experts: int = 0  # Extra copies in each of those layers.

    def layer_indices(self) -> Iterable[int]:
        indices = range(self.config.num_hidden_layers)
        return tqdm(indices, desc="Loading weights", unit="layer") if self.progress else indices

    def shard_heads(self, num_heads: int, num_kv_heads: int) -> HeadShards:
        return shard_heads(num_heads, num_kv_heads, *self._tp_place)

    @property
    def attention_heads(self) -> HeadShards:
        return self.shard_heads(self.config.num_attention_heads, self.config.num_key_value_heads)

    def shard_units(self, count: int) -> Shard:
        return shard_units(count, *self._tp_place)

    @property
    def _tp_place(self) -> tuple[int, int]:
        return self.group.tp_rank, self.group.attention_groups.tp_size

    def gather(
        self, shard: Shard, width: int, dtype: torch.dtype = torch.float32, name: str = "gathered"
    ) -> Gather:
        """Return what joins the ranks' shards of rows of `width` values."""
        return Gather(self.ops, self.group, shard.columns(width), dtype, name)

    def out_projection(
        self, prefix: str, in_features: int, inputs: Shard | None, bias: bool = False
    ) -> ParallelLinear:
        """Read a layer's last projection. Each rank has that shard of its `inputs`, or all."""
        whole = self.whole(prefix, self.config.hidden_size, bias, in_features)
        return self._parallel(whole, inputs, self._place_for([whole.weight], gathers=1))

    def _place_for(self, weights: list[HostWeight], gathers: int) -> tuple[int, int]:
        """Return this rank's place among those that split these weights, if that pays."""
        tp_rank, tp_size = self._tp_place
        values = sum(len(weight) * weight.in_features for weight in weights)
        pays = values - values // tp_size >= gathers * self.ops.values_per_gather
        return (tp_rank, tp_size) if pays else (0, 1)

    def _parallel(
        self, whole: WeightSlice, inputs: Shard | None, place: tuple[int, int]
    ) -> ParallelLinear:
        ops, weight = self.ops, whole.weight
        outputs = shard_outputs(len(weight), *place)
        before = self.gather(inputs, weight.in_features, ops.dtype) if inputs else None
        packed = self.fuse([whole.shard(outputs)])
        return ParallelLinear(ops, packed, self.gather(outputs, len(weight)), before)

    def embedding(self, scale: float = 1.0) -> Embedding:
        shape = (self.config.vocab_size, self.config.hidden_size)
        name = EMBEDDING
        if self.config.tie_word_embeddings and name not in self.checkpoint:
            name = LM_HEAD if LM_HEAD in self.checkpoint else name  # Either may be the one saved.
        table = self.ops.pack_embedding(
            *shape, lambda rows: self.checkpoint.read(name, shape, rows)
        )
        return Embedding(table, scale)

    def lm_head(self, scale: float = 1.0) -> LMHead:
        """Read this rank's shard of the LM head.

        As in transformers, a head in the checkpoint is used even if the config ties it.
        """
        vocab_size, hidden_size = self.config.vocab_size, self.config.hidden_size
        shard = shard_range(vocab_size, self.group.rank, self.group.world_size)
        prefix = LM_HEAD.removesuffix(".weight")
        tied = self.config.tie_word_embeddings and not self.has_linear(prefix)

        def read(piece: slice) -> HostWeight:
            rows = shard[piece]
            if not tied:
                return self.host_weight(prefix, vocab_size, hidden_size, rows)
            part = slice(rows.start, rows.stop)
            return HostWeight.plain(
                self.checkpoint.read(EMBEDDING, (vocab_size, hidden_size), part)
            )

        weight = self.ops.pack_in_pieces(len(shard), hidden_size, read)
        weight = replace(weight, whole_rows=vocab_size)
        return LMHead(self.ops, self.group, weight, vocab_size, scale)

    def stack(
        self, layers: list[Layer], norm: str = "model.norm", residual_scale: float = 1.0
    ) -> Stack:
        """Follow the layers with the final norm that has the prefix `norm`."""
        return Stack(self.ops, layers, self.norm(norm), residual_scale)

    def layer(self, prefix: str, mixer: Mixer, mlp: MLP | MoE) -> Layer:
        """Make a layer of a mixer and an MLP, by reading the norm that stands before each."""
        mixer_norm = self.norm(f"{prefix}.input_layernorm")
        return Layer(mixer_norm, mixer, self.norm(f"{prefix}.post_attention_layernorm"), mlp)

    def attention(
        self,
        prefix: str,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
        gated: bool = False,
        scale: float | None = None,
        window: int | None = None,
    ) -> Attention:
        """Read grouped-query attention. The softmax's `scale` defaults to 1 / sqrt(head_dim).

        If it is `gated`, q_proj holds each head's query followed by the gate for its output.
        """
        config, dim = self.config, self.config.head_dim
        own, own_kv = shards = self.attention_heads
        heads = AttentionConfig(
            num_heads=len(own.own),
            num_kv_heads=len(own_kv.own),
            head_dim=dim,
            rotary=config.rope,
            scale=dim**-0.5 if scale is None else scale,
            window=window or 0,
        )
        q_size = own.units * dim
        q_sizes = [dim, dim] * heads.num_heads if gated else [heads.num_heads * dim]
        q = self.whole(f"{prefix}.q_proj", q_size * (1 + gated), qkv_bias).shard(own).split(q_sizes)
        k, v = (self.keys_or_values(f"{prefix}.{x}_proj", shards, dim, qkv_bias) for x in "kv")
        qkv = self.fuse([*q[0::2], k, v])
        gate = self.fuse(q[1::2]) if gated else None
        norms = None
        if qk_norm:
            norms = self.norm(f"{prefix}.q_norm", dim), self.norm(f"{prefix}.k_norm", dim)
        out = self.out_projection(f"{prefix}.o_proj", q_size, own, out_bias)
        scales = self.cache_scales(prefix)
        return Attention(self.ops, heads, qkv, out, norms, gate, cache_scales=scales)

    def keys_or_values(
        self, prefix: str, shards: HeadShards, dim: int, bias: bool = False
    ) -> WeightSlice:
        """Read this rank's KV heads of a projection."""
        own = self.whole(prefix, shards.kv_heads.units * dim, bias).shard(shards.kv_heads)
        # Keys and values that several heads share take few weights, and suffer most from 4 bits.
        shared = shards.kv_heads.units < shards.heads.units
        return own._replace(weight=self.ops.maybe_quantize(own.weight, shared))

    def cache_scales(self, prefix: str) -> tuple[float, float]:
        """Return what an attention layer's keys and values are divided by as they are cached."""
        if self.ops.kv_dtype is not FP8_CACHE:
            return 1.0, 1.0
        keys, values = (read_cache_scale(self.checkpoint, prefix, x) for x in "kv")
        return keys, values

    def recurrence(
        self,
        prefix: str,
        shards: HeadShards,
        *,
        key_dim: int,
        value_dim: int,
        conv_weight: Tensor,
        conv_bias: Tensor | None = None,
        skip: Tensor | None = None,
        decays_per_head: int = 1,
        a_log_shape: tuple[int, ...] = (),
    ) -> RecurrentWeights:
        """Read a recurrent layer's decay and step bias, and pack them with its convolution.

        `conv_weight` is [channels, 1, kernel size], as a Conv1d stores it. It and `conv_bias` have
        the channels of all ranks' queries, keys and values. `a_log_shape` defaults to [heads].
        """
        (heads, key_heads), decay_name = shards, f"{prefix}.A_log"

        def own_channels(whole: Tensor) -> Tensor:
            q, k, v = whole.split([key_heads.units * key_dim] * 2 + [heads.units * value_dim])
            return torch.cat([key_heads.of(q), key_heads.of(k), heads.of(v)])

        pack = self.ops.pack_floats
        a_log = self.host_tensor(decay_name, *a_log_shape or [heads.units]).flatten()
        # Only the upper end can overflow: a very negative A_log gives a decay rate of 0.
        if fault := value_fault(a_log.clamp(min=0), math.log(MAX_WEIGHT)):
            raise self.checkpoint.damaged(decay_name, fault)
        return RecurrentWeights(
            len(key_heads.own),
            key_dim,
            len(heads.own),
            value_dim,
            conv_weight=pack(own_channels(conv_weight)[:, 0].T),
            conv_bias=None if conv_bias is None else pack(own_channels(conv_bias)),
            log_decay=pack(heads.of(-a_log.double().exp()).repeat_interleave(decays_per_head)),
            step_bias=self.vector(f"{prefix}.dt_bias", heads.units * decays_per_head, heads),
            skip=skip,
        )

    def mlp(
        self,
        prefix: str,
        intermediate_size: int,
        output_gate: PackedWeight | None = None,
        activation: Activation = SWIGLU,
    ) -> MLP:
        """Read a dense layer or shared experts."""
        weights = self.mlp_weights(prefix, intermediate_size, activation)
        return self.parallel_mlp(weights, output_gate, activation)

    def parallel_mlp(
        self,
        weights: list[HostWeight],
        output_gate: PackedWeight | None = None,
        activation: Activation = SWIGLU,
    ) -> MLP:
        *gate_up, down = (WeightSlice(weight, None) for weight in weights)
        place = self._place_for(weights, gathers=2)
        shard = shard_outputs(down.weight.in_features, *place)
        packed = self.ops.pack_gate_up([each.shard(shard).weight for each in gate_up], activation)
        packed = replace(packed, whole_rows=sum(map(len, weights[:-1])))
        return MLP(self.ops, packed, self._parallel(down, shard, place), output_gate)

    def sliced_mlp(self, weights: list[HostWeight], activation: Activation = SWIGLU) -> MoE:
        """Share a dense model's MLP among the ranks, as experts that every row goes to."""
        hidden_size, size = len(weights[-1]), weights[-1].in_features
        count = num_mlp_slices(size)
        # A router of zeros gives equal routing weights, which the scale brings to exactly 1.
        router = self.ops.pack(HostWeight.plain(torch.zeros(count, hidden_size)), exact=True)
        dispatcher = self._dispatcher(list(range(count)))
        shard = dispatcher.local_shard
        slices = self.ops.pack_slices(shard, weights, mlp_slice_size(size), activation)
        return MoE(self.ops, dispatcher, router, Routing(count, scale=count), slices)

    def moe(
        self,
        prefix: str,
        routing: Routing,
        num_experts: int,
        intermediate_size: int,
        shared: MLP | None = None,
        activation: Activation = SWIGLU,
        router_name: str = "gate",
        latent_size: int | None = None,
    ) -> MoE:
        """Read an MoE layer's router, and the experts that are placed on this rank.

        The experts work on rows of `latent_size`, which defaults to the hidden size.
        """
        router = self.router(f"{prefix}.{router_name}", num_experts)
        dispatcher, routing = self.place_experts(routing, num_experts)
        sizes = intermediate_size, latent_size or self.config.hidden_size
        experts = self._experts(f"{prefix}.experts", dispatcher, *sizes, activation)
        return MoE(self.ops, dispatcher, router, routing, experts, shared)

    def router(self, prefix: str, num_experts: int, bias: bool = False) -> PackedWeight:
        """Read a router. It is never quantised: rounding would change the chosen experts."""
        part = self.whole(prefix, num_experts, bias)
        return self.ops.pack(part.weight, bias=part.bias, exact=True)

    def place_experts(self, routing: Routing, num_experts: int) -> tuple[ExpertDispatcher, Routing]:
        """Decide which ranks hold the next layer's experts, and make the routing follow that."""
        placement = list(range(num_experts))
        if load := next(self.expert_loads, None):
            placement = balanced_placement(load, self.group.world_size, self.num_redundant_experts)
            table = torch.tensor(copy_table(placement), dtype=torch.int32, device=self.ops.device)
            routing = replace(routing, expert_map=table)
        return self._dispatcher(placement), routing

    def _dispatcher(self, placement: list[int]) -> ExpertDispatcher:
        if self.group.attention_groups.num_groups == 1:
            return AllReduceDispatcher(self.group, placement, self.ops.call)
        ops = self.ops
        return AllGatherDispatcher(self.group, placement, ops.call, ops.buffer, ops.row_copier())

    def _experts(
        self,
        prefix: str,
        dispatcher: ExpertDispatcher,
        intermediate_size: int,
        hidden_size: int,
        activation: Activation,
    ) -> Experts:
        """Read this rank's experts, which are stored one by one or stacked in two tensors."""
        num_experts = len(set(dispatcher.placement))
        formats: list[list[WeightFormat]] = []

        def read_stacked(expert: int) -> list[HostWeight]:
            gate_up_shape = (num_experts, 2 * intermediate_size, hidden_size)
            down_shape = (num_experts, hidden_size, intermediate_size)
            gate_up = self.stacked_weight(f"{prefix}.gate_up_proj", gate_up_shape, expert)
            down = self.stacked_weight(f"{prefix}.down_proj", down_shape, expert)
            return [*gate_up.split([intermediate_size] * 2), down]

        def read_separate(expert: int) -> list[HostWeight]:
            name = f"{prefix}.{expert}"
            weights = self.mlp_weights(name, intermediate_size, activation, hidden_size)
            formats.append([weight.format for weight in weights])
            if formats[-1] != formats[0]:
                raise ModelError(f"{name} is not quantised as the experts before it are.")
            return [weight.with_paired_scales() for weight in weights]

        is_stacked = activation.gated and f"{prefix}.gate_up_proj" in self.checkpoint
        read = read_stacked if is_stacked else read_separate
        return self.ops.pack_experts(
            dispatcher.local_shard, lambda index: read(dispatcher.placement[index]), activation
        )

    def mlp_weights(
        self,
        prefix: str,
        intermediate_size: int,
        activation: Activation = SWIGLU,
        hidden_size: int | None = None,
    ) -> list[HostWeight]:
        """Read an MLP's gate (if its activation has one), up and down projections."""
        hidden_size = hidden_size or self.config.hidden_size
        names = ("gate_proj", "up_proj") if activation.gated else ("up_proj",)
        gate_up = [self.host_weight(f"{prefix}.{n}", intermediate_size, hidden_size) for n in names]
        if gate_up[0].format != gate_up[-1].format:
            raise ModelError(f"The gate and up projections of {prefix} are not quantised alike.")
        return [*gate_up, self.host_weight(f"{prefix}.down_proj", hidden_size, intermediate_size)]
