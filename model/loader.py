"""Turns a checkpoint's named tensors into this rank's layers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from collectives.experts import share
from collectives.group import Group
from model.checkpoint import Checkpoint
from model.kernels.reference import Kernels
from model.kernels.types import Experts, Heads, Matrix, Norm, Recurrence
from model.layers import MLP, Embedding, Head, Layer, MoE
from model.mixers import Attention, Mixer


class Piece(NamedTuple):
    """Some of a stored matrix's outputs, not yet read."""

    weight: Tensor
    bias: Tensor | None


@dataclass
class Loader:
    checkpoint: Checkpoint
    config: Any
    ops: Kernels
    group: Group
    progress: bool = False
    root: str = "model"  # What the decoder's tensors' names begin with.
    norm_offset: float = 0.0  # A norm scales by its stored weight plus this.

    @property
    def width(self) -> int:
        return int(self.config.hidden_size)

    def layer_numbers(self) -> Iterable[int]:
        layers = range(self.config.num_hidden_layers)
        return tqdm(layers, desc="Loading weights", unit="layer", disable=not self.progress)

    def values(self, name: str, *shape: int) -> Tensor:
        """A small tensor, still on the host."""
        return self.checkpoint.read(name, shape).float()

    def vector(self, name: str, size: int) -> Tensor:
        return self.ops.floats(self.values(name, size))

    def norm(self, prefix: str, size: int | None = None) -> Norm:
        weight = self.values(f"{prefix}.weight", size or self.width) + self.norm_offset
        return Norm(self.ops.floats(weight), self.config.rms_norm_eps)

    def pieces(
        self, prefix: str, sizes: list[int], bias: bool = False, inputs: int | None = None
    ) -> list[Piece]:
        """A stored matrix, cut along its outputs."""
        weight = self.checkpoint.read(f"{prefix}.weight", (sum(sizes), inputs or self.width))
        biases = self.values(f"{prefix}.bias", sum(sizes)).split(sizes) if bias else repeat(None)
        return list(map(Piece, weight.split(sizes), biases))

    def joined(self, pieces: list[Piece]) -> Matrix:
        biases = [piece.bias for piece in pieces if piece.bias is not None]
        weights = (piece.weight for piece in pieces)
        return self.ops.pack(*weights, bias=torch.cat(biases) if biases else None)

    def matrix(self, prefix: str, outputs: int, inputs: int, bias: bool = False) -> Matrix:
        return self.joined(self.pieces(prefix, [outputs], bias, inputs))

    def embedding(self, scale: float = 1.0) -> Embedding:
        name, shape = f"{self.root}.embed_tokens.weight", (self.config.vocab_size, self.width)
        table = self.ops.table(*shape, lambda rows: self.checkpoint.read(name, shape, rows))
        return Embedding(table, scale)

    def head(self, scale: float = 1.0) -> Head:
        vocab_size, tied = self.config.vocab_size, self.config.tie_word_embeddings
        mine = share(vocab_size, self.group.rank, self.group.world)
        name = f"{self.root}.embed_tokens.weight" if tied else "lm_head.weight"

        def read(rows: slice) -> Tensor:
            part = slice(mine.start + rows.start, mine.start + rows.stop)
            return self.checkpoint.read(name, (vocab_size, self.width), part)

        matrix = self.ops.pack_in_pieces(len(mine), self.width, read)
        return Head(self.ops, self.group, matrix, vocab_size, scale)

    def heads(self, scale: float | None = None, rotary: bool = True) -> Heads:
        config = self.config
        dim = getattr(config, "head_dim", None) or self.width // config.num_attention_heads
        rope = config.rope_parameters
        return Heads(
            queries=config.num_attention_heads,
            kv=config.num_key_value_heads,
            dim=dim,
            rotary_dim=int(dim * rope.get("partial_rotary_factor", 1.0)) if rotary else 0,
            rope_theta=rope["rope_theta"],
            scale=dim**-0.5 if scale is None else scale,
        )

    def attention(
        self,
        prefix: str,
        heads: Heads,
        *,
        qkv_bias: bool,
        out_bias: bool,
        qk_norm: bool,
        gated: bool = False,
    ) -> Attention:
        """If `gated`, each head's query is stored with its output's gate behind it."""
        sizes = [heads.dim] * 2 * heads.queries if gated else [heads.dim * heads.queries]
        queries = self.pieces(f"{prefix}.q_proj", sizes, qkv_bias)
        keys = self.pieces(f"{prefix}.k_proj", [heads.kv * heads.dim], qkv_bias)
        values = self.pieces(f"{prefix}.v_proj", [heads.kv * heads.dim], qkv_bias)
        qkv = self.joined(queries[::2] + keys + values)
        gate = self.joined(queries[1::2]) if gated else None
        norms = None
        if qk_norm:
            norms = (
                self.norm(f"{prefix}.q_norm", heads.dim),
                self.norm(f"{prefix}.k_norm", heads.dim),
            )
        out = self.matrix(f"{prefix}.o_proj", self.width, heads.queries * heads.dim, out_bias)
        return Attention(self.ops, heads, qkv, out, norms, gate)

    def recurrence(
        self,
        prefix: str,
        sizes: tuple[int, int, int, int],
        taps: Tensor,
        bias: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> Recurrence:
        """`taps` are [channels, 1, width], as a convolution stores them."""
        floats, heads = self.ops.floats, sizes[2]
        return Recurrence(
            *sizes,
            taps=floats(taps[:, 0].T),
            bias=None if bias is None else floats(bias),
            log_decay=floats(-self.values(f"{prefix}.A_log", heads).double().exp()),
            step_bias=self.vector(f"{prefix}.dt_bias", heads),
            skip=skip,
        )

    def layer(self, prefix: str, mixer: Mixer, mlp: MLP | MoE) -> Layer:
        before, after = f"{prefix}.input_layernorm", f"{prefix}.post_attention_layernorm"
        return Layer(self.norm(before), mixer, self.norm(after), mlp)

    def mlp(self, prefix: str, inner: int, gate: Matrix | None = None) -> MLP:
        *gate_up, down = self._projections(prefix, inner)
        return MLP(self.ops, self.ops.pack_gated(*gate_up), self.ops.pack(down), gate)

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
