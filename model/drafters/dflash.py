"""DFlash (arXiv 2602.06036): a small model that drafts a whole block in one pass.

Its keys and values for the text so far come from the target's layers, not from its own. The block
is the last token and then mask tokens, and each of its rows sees all the others. The block's own
keys go past the sequence's end, where the next step writes the true ones.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from model.batch import Batch, Verdicts
from model.drafters.base import Drafter, ForwardOutput, rows_ahead
from model.errors import ModelError
from model.footprint import Footprint, gemm_footprint
from model.kernels.interface import Kernels
from model.kernels.types import Norm, PackedWeight
from model.layers.attention import Attention
from model.layers.embedding import Embedding, LMHead
from model.layers.rotary import ROPE_TYPES
from model.layers.stack import HyperConnectedStack, Layer, Stack
from model.loading.loader import Loader

MAX_GAMMA = 31


@dataclass(frozen=True)
class DraftModel:
    folder: Path
    config: Any
    aux_layers: tuple[int, ...]
    mask_token: int
    embedding_scale: float
    gamma: int  # Drafts in a block.


def read_draft_model(folder: Path, target: Any, gamma: int | None) -> DraftModel:
    path = folder / "config.json"
    try:
        stored = json.loads(path.read_bytes())
        own = stored | stored["dflash_config"]
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        taps, mask = tuple(map(int, own["target_layer_ids"])), int(own["mask_token_id"])
        trained, scale = int(own["block_size"]) - 1, float(own.get("input_embedding_scale", 1))
    except Exception as error:  # Transformers validates fields with errors of many types.
        problem = f"{type(error).__name__}: {error}"
        raise ModelError(f"{path} is not a DFlash model's config: {problem}") from None
    config.quantization_config = stored.get("quantization_config")
    gamma = gamma or min(trained, MAX_GAMMA)
    before_last = target.num_hidden_layers - 1
    checks = {
        "its layers are not Qwen3's": config.model_type == "qwen3" and config.hidden_act == "silu",
        f"its hidden_size is {config.hidden_size}, and the model's is {target.hidden_size}": (
            config.hidden_size == target.hidden_size
        ),
        f"it reads layers {list(taps)}, and only 0 to {before_last - 1} can be read": (
            taps and min(taps) >= 0 and max(taps) < before_last
        ),
        f"its mask token {mask} is outside the model's vocabulary": 0 <= mask < target.vocab_size,
        f"its blocks hold {trained} drafts, and {gamma} were asked for": 1 <= gamma <= trained,
        "it has sliding or causal layers": not (
            own.get("is_causal") or "sliding_attention" in (own.get("layer_types") or ())
        ),
        "it is quantised": not config.quantization_config,
    }
    for problem, passed in checks.items():
        if not passed:
            raise ModelError(f"The draft model in {folder} cannot be used: {problem}.")
    if (rope := config.rope_parameters["rope_type"]) not in ROPE_TYPES:
        raise ModelError(f"{path} has rope_type {rope!r}, which is not supported.")
    return DraftModel(folder, config, taps, mask, scale, gamma)


@dataclass
class DFlash(Drafter):
    ops: Kernels
    model: DraftModel
    embedding: Embedding
    fusion: PackedWeight
    fused_norm: Norm
    contexts: list[tuple[Attention, PackedWeight]]  # For each layer, to its keys and values.
    stack: Stack
    head: LMHead

    @classmethod
    def load(
        cls, loader: Loader, model: DraftModel, embedding: Embedding, stack: Stack, head: LMHead
    ) -> "DFlash":
        """`load` reads the draft model. The last three are the target's."""
        if isinstance(stack, HyperConnectedStack):
            raise ModelError("DFlash cannot draft for a model with several residual streams.")
        config, heads, bias = loader.config, loader.attention_config(), loader.config.attention_bias
        layers, contexts = [], []
        for prefix in (f"layers.{number}" for number in range(config.num_hidden_layers)):
            name = f"{prefix}.self_attn"
            attention = loader.attention(name, heads, qkv_bias=bias, out_bias=bias, qk_norm=True)
            mlp = loader.mlp(f"{prefix}.mlp", config.intermediate_size)
            layers.append(loader.layer(prefix, attention, mlp))
            both = [
                loader.slices(f"{name}.{n}_proj", [heads.num_kv_heads * heads.head_dim], bias)[0]
                for n in "kv"
            ]
            contexts.append((attention, loader.joined(both)))
        return cls(
            loader.ops,
            model,
            Embedding(embedding.table, model.embedding_scale),
            loader.matrix("fc", loader.hidden_size, len(model.aux_layers) * loader.hidden_size),
            loader.norm("hidden_norm"),
            contexts,
            Stack(loader.ops, layers, loader.norm("norm")),
            head,
        )

    @property
    def layers(self) -> list[Layer]:
        return self.stack.layers

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.model.aux_layers

    def __call__(self, forward: ForwardOutput, batch: Batch, verdicts: Verdicts) -> list[Tensor]:
        self.update_cache(forward, batch, verdicts)
        if not batch.max_proposed:
            return []
        last, count = verdicts.next_token.clamp(min=0)[:, None], self.model.gamma + 1
        tokens = torch.nn.functional.pad(last, (0, count - 1), value=self.model.mask_token)
        rows = rows_ahead(batch, tokens, verdicts.position, 0)
        ends = rows.positions.view(-1, count).amax(1)[rows.sequence_ids]
        rows = replace(rows, visible_until=ends.where(rows.positions >= 0, -1))
        hidden = self.stack(self.embedding(rows.tokens), rows).unflatten(0, (-1, count))
        masks = hidden[:, 1 : 1 + batch.max_proposed].flatten(0, 1).contiguous()
        return list(self.head.argmax(self.head(masks)).view(len(hidden), -1).unbind(1))

    def update_cache(self, forward: ForwardOutput, batch: Batch, verdicts: Verdicts) -> None:
        ops = self.ops
        fused = ops.linear(torch.cat(forward.aux_hidden_states, 1), self.fusion)
        fused = ops.add_norm(fused, None, 0.0, self.fused_norm)
        for attention, matrix in self.contexts:
            heads = replace(attention.heads, num_heads=0)
            ops.store_kv(
                ops.linear(fused, matrix), batch.metadata, heads, attention.norms, attention.cache
            )

    def footprint(self) -> Footprint:
        own = (
            self.stack.footprint()
            + gemm_footprint(self.fusion)
            + gemm_footprint(self.contexts[0][1])
        )
        return replace(
            own, rotary_dim=0, draft_rotary_dim=own.rotary_dim, aux_layers=len(self.aux_layers)
        )
