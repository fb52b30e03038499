"""Turns a checkpoint's named tensors into this rank's layers."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from collectives.dispatch import AllReduceDispatcher, ExpertDispatcher
from collectives.expert_placement import balanced_placement, shard_range
from collectives.group import Group
from model.errors import ModelError
from model.kernels.interface import Kernels
from model.kernels.mla_types import RoPE
from model.kernels.types import (
    AttentionConfig,
    Experts,
    Norm,
    PackedWeight,
    RecurrentWeights,
    Rotary,
    Routing,
)
from model.layers.attention import Attention
from model.layers.base import Mixer
from model.layers.embedding import Embedding, LMHead
from model.layers.moe import MLP, MoE
from model.layers.rotary import rotary_of
from model.layers.stack import Layer
from model.loading.checkpoint import Checkpoint
from model.quantization.formats import HostWeight

EMBEDDING = "model.embed_tokens.weight"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
FP8_BLOCK = (128, 128)


class WeightSlice(NamedTuple):
    """Some of a stored matrix's outputs, not yet read."""

    weight: HostWeight
    bias: Tensor | None


@dataclass
class Loader:
    checkpoint: Checkpoint
    config: Any
    ops: Kernels
    group: Group
    progress: bool = False
    norm_offset: float = 0.0  # A norm scales by its stored weight plus this.
    expert_loads: Iterator[list[int]] = field(
        default_factory=lambda: iter(())
    )  # For the next MoE layers.

    @property
    def hidden_size(self) -> int:
        return int(self.config.hidden_size)

    def layer_numbers(self) -> Iterable[int]:
        layers = range(self.config.num_hidden_layers)
        return tqdm(layers, desc="Loading weights", unit="layer") if self.progress else layers

    def values(self, name: str, *shape: int) -> Tensor:
        """A small tensor, still on the host."""
        return self.checkpoint.read(name, shape).float()

    def vector(self, name: str, size: int) -> Tensor:
        return self.ops.pack_floats(self.values(name, size))

    def norm(self, prefix: str, size: int | None = None) -> Norm:
        weight = self.values(f"{prefix}.weight", size or self.hidden_size) + self.norm_offset
        return Norm(self.ops.pack_floats(weight), self.config.rms_norm_eps)

    @property
    def block(self) -> tuple[int, int]:
        """The outputs and inputs that share a scale in FP8."""
        quantisation = self.config.quantization_config or {}
        rows, columns = quantisation.get("weight_block_size") or FP8_BLOCK
        return rows, columns

    def weight(self, prefix: str, outputs: int, inputs: int) -> HostWeight:
        return self.checkpoint.weight(prefix, outputs, inputs, self.block)

    def rope(self, head_dim: int, label: str | None = None, paired: bool = True) -> RoPE:
        frequencies, magnitude = rotary_of(self.config, head_dim, label)
        return RoPE(self.ops.pack_floats(torch.tensor(frequencies)), magnitude, paired)

    def slices(
        self, prefix: str, sizes: list[int], bias: bool = False, inputs: int | None = None
    ) -> list[WeightSlice]:
        """A stored matrix, cut along its outputs."""
        weight = self.weight(prefix, sum(sizes), inputs or self.hidden_size)
        biases = self.values(f"{prefix}.bias", sum(sizes)).split(sizes) if bias else repeat(None)
        return list(map(WeightSlice, weight.split(sizes), biases))

    def joined(self, pieces: list[WeightSlice]) -> PackedWeight:
        bias = None
        if any(piece.bias is not None for piece in pieces):
            bias = torch.cat([torch.zeros(len(w)) if b is None else b for w, b in pieces])
        return self.ops.pack(*(piece.weight for piece in pieces), bias=bias)

    def matrix(self, prefix: str, outputs: int, inputs: int, bias: bool = False) -> PackedWeight:
        return self.joined(self.slices(prefix, [outputs], bias, inputs))

    def embedding(self, scale: float = 1.0) -> Embedding:
        shape = (self.config.vocab_size, self.hidden_size)
        table = self.ops.pack_embedding(
            *shape, lambda rows: self.checkpoint.read(EMBEDDING, shape, rows)
        )
        return Embedding(table, scale)

    def lm_head(self, scale: float = 1.0) -> LMHead:
        vocab_size, tied = self.config.vocab_size, self.config.tie_word_embeddings
        mine = shard_range(vocab_size, self.group.rank, self.group.world_size)
        name = EMBEDDING if tied else "lm_head.weight"

        def read(rows: slice) -> Tensor:
            part = slice(mine.start + rows.start, mine.start + rows.stop)
            return self.checkpoint.read(name, (vocab_size, self.hidden_size), part)

        matrix = self.ops.pack_in_pieces(len(mine), self.hidden_size, read)
        return LMHead(self.ops, self.group, matrix, vocab_size, scale)

    def attention_config(self, scale: float | None = None, rotary: bool = True) -> AttentionConfig:
        config = self.config
        dim = getattr(config, "head_dim", None) or self.hidden_size // config.num_attention_heads
        return AttentionConfig(
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=dim,
            rotary=rotary_of(config, dim) if rotary else Rotary(),
            scale=dim**-0.5 if scale is None else scale,
        )

    def attention(
        self,
        prefix: str,
        heads: AttentionConfig,
        *,
        qkv_bias: bool,
        out_bias: bool,
        qk_norm: bool,
        gated: bool = False,
    ) -> Attention:
        """If `gated`, each head's query is stored with its output's gate behind it."""
        sizes = (
            [heads.head_dim] * 2 * heads.num_heads if gated else [heads.head_dim * heads.num_heads]
        )
        queries = self.slices(f"{prefix}.q_proj", sizes, qkv_bias)
        keys = self.slices(f"{prefix}.k_proj", [heads.num_kv_heads * heads.head_dim], qkv_bias)
        values = self.slices(f"{prefix}.v_proj", [heads.num_kv_heads * heads.head_dim], qkv_bias)
        qkv = self.joined(queries[::2] + keys + values)
        gate = self.joined(queries[1::2]) if gated else None
        norms = None
        if qk_norm:
            norms = (
                self.norm(f"{prefix}.q_norm", heads.head_dim),
                self.norm(f"{prefix}.k_norm", heads.head_dim),
            )
        out = self.matrix(
            f"{prefix}.o_proj", self.hidden_size, heads.num_heads * heads.head_dim, out_bias
        )
        return Attention(self.ops, heads, qkv, out, norms, gate)

    def recurrence(
        self,
        prefix: str,
        sizes: tuple[int, int, int, int],
        taps: Tensor,
        bias: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> RecurrentWeights:
        """`taps` are [channels, 1, width], as a convolution stores them."""
        floats, heads = self.ops.pack_floats, sizes[2]
        return RecurrentWeights(
            *sizes,
            conv_weight=floats(taps[:, 0].T),
            conv_bias=None if bias is None else floats(bias),
            log_decay=floats(-self.values(f"{prefix}.A_log", heads).double().exp()),
            step_bias=self.vector(f"{prefix}.dt_bias", heads),
            skip=skip,
        )

    def layer(self, prefix: str, mixer: Mixer, mlp: MLP | MoE) -> Layer:
        before, after = f"{prefix}.input_layernorm", f"{prefix}.post_attention_layernorm"
        return Layer(self.norm(before), mixer, self.norm(after), mlp)

    def mlp(
        self, prefix: str, inner: int, gate: PackedWeight | None = None, limit: float = math.inf
    ) -> MLP:
        gating, up, down = self._projections(prefix, inner)
        return MLP(self.ops, self.ops.pack_swiglu(gating, up, limit), self.ops.pack(down), gate)

    def moe(
        self,
        prefix: str,
        routing: Routing,
        count: int,
        inner: int,
        shared: MLP | None = None,
        limit: float = math.inf,
        router: str = "gate",
    ) -> MoE:
        # A router's rounding would change which experts are chosen, and it is small.
        scores = self.ops.pack(
            self.weight(f"{prefix}.{router}", count, self.hidden_size), exact=True
        )
        load = next(self.expert_loads, None)
        placement = list(range(count))
        if load:
            placement = balanced_placement(load, self.group.world_size)
            places = torch.tensor(placement).argsort().to(self.ops.device, torch.int32)
            routing = replace(routing, expert_map=places)
        dispatcher = AllReduceDispatcher(self.group, placement, self.ops.call)
        experts = self._experts(f"{prefix}.experts", dispatcher, inner, limit)
        return MoE(self.ops, dispatcher, scores, routing, experts, shared)

    def _experts(
        self, prefix: str, dispatcher: ExpertDispatcher, inner: int, limit: float
    ) -> Experts:
        """They are stored one by one, or in two tensors with the gates' rows before the ups'."""
        read, width, count = self.checkpoint.read, self.hidden_size, len(dispatcher.placement)
        formats: list[object] = []

        def fused(expert: int) -> list[HostWeight]:
            both = read(f"{prefix}.gate_up_proj", (count, 2 * inner, width), expert)
            down = read(f"{prefix}.down_proj", (count, width, inner), expert)
            return list(map(HostWeight.plain, [*both.chunk(2), down]))

        def separate(expert: int) -> list[HostWeight]:
            weights = self._projections(f"{prefix}.{expert}", inner)
            formats.append([weight.format for weight in weights])
            if formats[-1] != formats[0]:
                raise ModelError(
                    f"{prefix}.{expert} is not quantised as the experts before it are."
                )
            return weights

        layout = fused if f"{prefix}.gate_up_proj" in self.checkpoint else separate
        return self.ops.pack_experts(
            dispatcher.local_shard, lambda index: layout(dispatcher.placement[index]), limit
        )

    def _projections(self, prefix: str, inner: int) -> list[HostWeight]:
        shapes = ((inner, self.hidden_size), (inner, self.hidden_size), (self.hidden_size, inner))
        weights = [
            self.weight(f"{prefix}.{name}", *shape)
            for name, shape in zip(PROJECTIONS, shapes, strict=True)
        ]
        if weights[0].format != weights[1].format:
            raise ModelError(f"The gate and up projections of {prefix} are not quantised alike.")
        return weights
