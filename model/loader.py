"""Turns a checkpoint's named tensors into this rank's layers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from collectives.experts import share
from collectives.group import Group
from model.checkpoint import Checkpoint
from model.kernels.reference import Kernels
from model.kernels.types import Experts, Heads, Matrix, Norm
from model.layers import MLP, Attention, Embedding, Head, Layer, MoE

EMBEDDING = "model.embed_tokens.weight"


@dataclass
class Loader:
    checkpoint: Checkpoint
    config: Any
    ops: Kernels
    group: Group
    progress: bool = False

    @property
    def width(self) -> int:
        return int(self.config.hidden_size)

    def layer_numbers(self) -> Iterable[int]:
        layers = range(self.config.num_hidden_layers)
        return tqdm(layers, desc="Loading weights", unit="layer", disable=not self.progress)

    def vector(self, name: str, size: int) -> Tensor:
        return self.checkpoint.read(name, (size,)).to(self.ops.device, torch.float32, copy=True)

    def norm(self, prefix: str, size: int | None = None) -> Norm:
        return Norm(self.vector(f"{prefix}.weight", size or self.width), self.config.rms_norm_eps)

    def matrix(self, prefix: str, outputs: int, inputs: int, bias: bool = False) -> Matrix:
        return self._stacked({prefix: outputs}, inputs, bias)

    def embedding(self, scale: float = 1.0) -> Embedding:
        table = self.checkpoint.read(EMBEDDING, (self.config.vocab_size, self.width))
        return Embedding(table.to(self.ops.device, self.ops.dtype, copy=True), scale)

    def head(self, scale: float = 1.0) -> Head:
        vocab_size = self.config.vocab_size
        mine = share(vocab_size, self.group.rank, self.group.world)
        name = EMBEDDING if self.config.tie_word_embeddings else "lm_head.weight"
        weight = self.checkpoint.read(name, (vocab_size, self.width), slice(mine.start, mine.stop))
        return Head(self.ops, self.group, self.ops.pack(weight), vocab_size, scale)

    def heads(self, scale: float | None = None) -> Heads:
        config = self.config
        dim = getattr(config, "head_dim", None) or self.width // config.num_attention_heads
        rope = config.rope_parameters
        return Heads(
            queries=config.num_attention_heads,
            kv=config.num_key_value_heads,
            dim=dim,
            rotary_dim=int(dim * rope.get("partial_rotary_factor", 1.0)),
            rope_theta=rope["rope_theta"],
            scale=dim**-0.5 if scale is None else scale,
        )

    def attention(
        self, prefix: str, heads: Heads, *, qkv_bias: bool, out_bias: bool, qk_norm: bool
    ) -> Attention:
        counts = {"q": heads.queries, "k": heads.kv, "v": heads.kv}
        parts = {f"{prefix}.{part}_proj": count * heads.dim for part, count in counts.items()}
        norms = None
        if qk_norm:
            norms = (
                self.norm(f"{prefix}.q_norm", heads.dim),
                self.norm(f"{prefix}.k_norm", heads.dim),
            )
        qkv = self._stacked(parts, self.width, qkv_bias)
        out = self.matrix(f"{prefix}.o_proj", self.width, heads.queries * heads.dim, out_bias)
        return Attention(self.ops, heads, qkv, out, norms)

    def layer(self, prefix: str, mixer: Attention, mlp: MLP | MoE) -> Layer:
        before, after = f"{prefix}.input_layernorm", f"{prefix}.post_attention_layernorm"
        return Layer(self.norm(before), mixer, self.norm(after), mlp)

    def mlp(self, prefix: str, inner: int) -> MLP:
        gate, up, down = self._projections(prefix, inner)
        return MLP(self.ops, self.ops.pack_gated(gate, up), self.ops.pack(down))

    def separate_experts(self, prefix: str, count: int, inner: int) -> Experts:
        """Experts stored one by one."""
        return self._experts(count, inner, lambda e: self._projections(f"{prefix}.{e}", inner))

    def fused_experts(self, gate_up: str, down: str, count: int, inner: int) -> Experts:
        """Experts stored in two tensors for the whole layer; gate rows come before up rows."""

        def read(expert: int) -> list[Tensor]:
            both = self.checkpoint.read(gate_up, (count, 2 * inner, self.width), expert)
            return [*both.chunk(2), self.checkpoint.read(down, (count, self.width, inner), expert)]

        return self._experts(count, inner, read)

    def _experts(self, count: int, inner: int, read: Callable[[int], list[Tensor]]) -> Experts:
        held = share(count, self.group.rank, self.group.world)
        return self.ops.pack_experts(held, self.width, inner, read)

    def _projections(self, prefix: str, inner: int) -> list[Tensor]:
        shapes = {
            "gate": (inner, self.width),
            "up": (inner, self.width),
            "down": (self.width, inner),
        }
        return [self.checkpoint.read(f"{prefix}.{p}_proj.weight", s) for p, s in shapes.items()]

    def _stacked(self, parts: dict[str, int], inputs: int, bias: bool) -> Matrix:
        weights = [self.checkpoint.read(f"{p}.weight", (size, inputs)) for p, size in parts.items()]
        biases = [self.vector(f"{p}.bias", size) for p, size in parts.items() if bias]
        return self.ops.pack(torch.cat(weights), torch.cat(biases) if bias else None)
