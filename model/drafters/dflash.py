"""DFlash (arXiv 2602.06036): a small model that drafts a whole block of tokens in one pass.

Its keys and values for the text so far are computed from the target model's hidden states, not
from its own. The block is the last token followed by mask tokens, and each of its rows attends to
all the others. The block's own keys go past the sequence's end, where the next step overwrites
them with the true ones.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor

from lockstep.model.batch import Batch, Verdicts
from lockstep.model.config import Computed, ConfigSource, ModelConfig, TransformerConfig
from lockstep.model.drafters.base import Drafter, ForwardOutput, lookahead_metadata
from lockstep.model.errors import ConfigError, ModelError
from lockstep.model.footprint import Footprint, gemm_footprint
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import Norm, PackedWeight
from lockstep.model.layers.attention import Attention
from lockstep.model.layers.embedding import Embedding, LMHead
from lockstep.model.layers.stack import HyperConnectedStack, Layer, Stack
from lockstep.model.loading.config_files import (
    CONFIG_FILE,
    ConfigFiles,
    in_a_folder,
    read_config_files,
)
from lockstep.model.loading.loader import Loader

MAX_GAMMA = 31


def _settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Merge DFlash's own keys, which may stand at the top level or in `dflash_config`."""
    return {**stored, **stored["dflash_config"]}


def _target_layers(source: ConfigSource) -> tuple[int, ...]:
    return tuple(map(int, _settings(source.stored)["target_layer_ids"]))


def _mask_token(source: ConfigSource) -> int:
    return int(_settings(source.stored)["mask_token_id"])


def _block_size(source: ConfigSource) -> int:
    return int(_settings(source.stored)["block_size"])


def _embedding_scale(source: ConfigSource) -> float:
    return float(_settings(source.stored).get("input_embedding_scale", 1))


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(TransformerConfig):
    """A dense Qwen3 model's config, with DFlash's own settings."""

    intermediate_size: int
    # The target model's layers whose outputs it reads.
    target_layer_ids: Annotated[tuple[int, ...], Computed(_target_layers)]
    mask_token_id: Annotated[int, Computed(_mask_token)]
    # The rows of a block in training: the last token, and the drafts.
    block_size: Annotated[int, Computed(_block_size)]
    input_embedding_scale: Annotated[float, Computed(_embedding_scale)]

    @classmethod
    def check_stored(cls, stored: dict[str, Any]) -> None:
        settings = _settings(stored)
        if stored["model_type"] != "qwen3":
            raise ConfigError("describes a draft model whose layers are not Qwen3's.")
        if settings.get("is_causal") or "sliding_attention" in (settings.get("layer_types") or ()):
            raise ConfigError("has sliding or causal layers, which a draft model must not have.")
        if stored.get("quantization_config"):
            raise ConfigError("describes a quantised draft model, which is not supported.")


@dataclass(frozen=True)
class DraftModel:
    """A draft model that has been checked against the target model, but not yet loaded."""

    folder: Path
    config: DFlashConfig
    gamma: int  # The drafts in a block.


def read_draft_model(
    folder: Path, target: ModelConfig, gamma: int | None, files: ConfigFiles | None = None
) -> DraftModel:
    """Read and check a draft model's config. `gamma` defaults to what it was trained for."""
    path, files = folder / CONFIG_FILE, files or read_config_files(folder)
    try:
        with in_a_folder(files, folder) as copy:
            config = DFlashConfig.read(copy, json.loads(files[CONFIG_FILE]))
    except ConfigError as error:
        raise ModelError(f"{path} {error}") from None
    except Exception as error:  # transformers validates fields with errors of many types.
        reason = f"{type(error).__name__}: {error}"
        raise ModelError(f"{path} is not a DFlash model's config: {reason}") from None
    gamma = gamma or min(config.block_size - 1, MAX_GAMMA)
    if mismatch := _find_mismatch(config, target, gamma):
        raise ModelError(f"The draft model in {folder} cannot be used: {mismatch}.")
    return DraftModel(folder, config, gamma)


def _find_mismatch(config: DFlashConfig, target: ModelConfig, gamma: int) -> str | None:
    if config.hidden_size != target.hidden_size:
        return f"its hidden_size is {config.hidden_size}, and the model's is {target.hidden_size}"
    # A stack does not keep the output of its last layer.
    layers, last_readable = list(config.target_layer_ids), target.num_hidden_layers - 2
    if not layers or min(layers) < 0 or max(layers) > last_readable:
        return f"it reads layers {layers}, and only 0 to {last_readable} can be read"
    if not 0 <= config.mask_token_id < target.vocab_size:
        return f"its mask token {config.mask_token_id} is outside the model's vocabulary"
    if not 1 <= gamma < config.block_size:
        return f"its blocks hold {config.block_size - 1} drafts, and {gamma} were asked for"
    return None


@dataclass
class DFlash(Drafter):
    """A loaded DFlash model. It shares the target model's embedding and LM head."""

    ops: Kernels
    config: DFlashConfig
    gamma: int
    embedding: Embedding
    context_projection: PackedWeight  # From the target's auxiliary hidden states to one row.
    context_norm: Norm
    # Each layer's attention, and its projection from that row to keys and values.
    kv_projections: list[tuple[Attention, PackedWeight]]
    stack: Stack
    lm_head: LMHead

    @classmethod
    def load(
        cls,
        loader: Loader[DFlashConfig],
        gamma: int,
        embedding: Embedding,
        target_stack: Stack,
        lm_head: LMHead,
    ) -> "DFlash":
        """Load the draft model from `loader`. The last three arguments are the target model's."""
        if isinstance(target_stack, HyperConnectedStack):
            raise ModelError("DFlash cannot draft for a model with several residual streams.")
        config, bias = loader.config, loader.config.attention_bias
        kv_size = config.num_key_value_heads * config.head_dim
        layers, kv_projections = [], []
        for index in range(config.num_hidden_layers):
            prefix, name = f"layers.{index}", f"layers.{index}.self_attn"
            attention = loader.attention(name, qkv_bias=bias, out_bias=bias, qk_norm=True)
            mlp = loader.mlp(f"{prefix}.mlp", config.intermediate_size)
            layers.append(loader.layer(prefix, attention, mlp))
            kv = [loader.whole(f"{name}.{part}", kv_size, bias) for part in ("k_proj", "v_proj")]
            own = [each.shard(loader.attention_heads.kv_heads) for each in kv]
            kv_projections.append((attention, loader.fuse(own)))
        aux_size = len(config.target_layer_ids) * config.hidden_size
        return cls(
            loader.ops,
            config,
            gamma,
            embedding=Embedding(embedding.table, config.input_embedding_scale),
            context_projection=loader.linear("fc", config.hidden_size, aux_size),
            context_norm=loader.norm("hidden_norm"),
            kv_projections=kv_projections,
            stack=loader.stack(layers, norm="norm"),
            lm_head=lm_head,
        )

    @property
    def layers(self) -> list[Layer]:
        return self.stack.layers

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.config.target_layer_ids

    def __call__(self, forward: ForwardOutput, batch: Batch, verdicts: Verdicts) -> list[Tensor]:
        self.update_cache(forward, batch, verdicts)
        if not batch.max_proposed:
            return []
        last_tokens, rows = verdicts.next_token.clamp(min=0)[:, None], self.gamma + 1
        tokens = torch.nn.functional.pad(
            last_tokens, (0, self.gamma), value=self.config.mask_token_id
        )
        metadata = lookahead_metadata(batch, tokens, verdicts.position, depth=0)
        block_ends = metadata.positions.view(-1, rows).amax(1)[metadata.sequence_ids]
        metadata = replace(metadata, visible_until=block_ends.where(metadata.positions >= 0, -1))
        hidden = self.stack(self.embedding(metadata.tokens), metadata).unflatten(0, (-1, rows))
        at_masks = hidden[:, 1 : 1 + batch.max_proposed].flatten(0, 1).contiguous()
        return list(self.lm_head.best_tokens(at_masks).view(len(hidden), -1).unbind(1))

    def update_cache(self, forward: ForwardOutput, batch: Batch, verdicts: Verdicts) -> None:
        """Cache keys and values for the step's rows, from the target model's hidden states."""
        ops = self.ops
        context = ops.linear(torch.cat(forward.aux_hidden_states, 1), self.context_projection)
        context = ops.add_norm(context, None, 0.0, self.context_norm)
        for attention, projection in self.kv_projections:
            no_queries = replace(attention.heads, num_heads=0)
            kv = ops.linear(context, projection)
            ops.store_kv(kv, batch.metadata, no_queries, attention.norms, attention.cache)

    def footprint(self) -> Footprint:
        own = self.stack.footprint() + gemm_footprint(self.context_projection)
        own += gemm_footprint(self.kv_projections[0][1])
        return replace(
            own, rotary_dim=0, draft_rotary_dim=own.rotary_dim, aux_layers=len(self.aux_layers)
        )
