"""What a model will need, found by building it without its weights.

The family's own code does the building, so the sizes cannot differ from those that loading gives.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from collectives.expert_placement import shard_range
from collectives.group import Group
from model.errors import ModelError
from model.families import FAMILIES
from model.footprint import Footprint
from model.kernels.cpu import ops as cpu_ops
from model.layers.moe import MoE
from model.loading.build import BuildOptions
from model.loading.checkpoint import Checkpoint, has_weights, read_index, renamed
from model.loading.config import announces_mtp
from model.loading.loader import Loader
from model.loading.meta import MetaCheckpoint, SizeCounter

VISION = re.compile(r"(model\.)?visual\.")
# A drafter's tensors, which may not be wanted, and buffers that older checkpoints hold.
SPARE = re.compile(r"mtp\.|.*\.rotary_emb\.inv_freq")
# A draft model uses the target's, even if it has copies.
BORROWED = ("embed_tokens.weight", "lm_head.weight")
LAYER = re.compile(r"model\.layers\.(\d+)\.")


@dataclass(frozen=True)
class ModelSizes:
    footprint: Footprint
    back_end: str
    itemsize: int
    hidden_size: int
    vocab_size: int
    max_context: int
    num_experts: int
    has_drafter: bool
    gamma: int  # With a draft model, the drafts in its block.
    moe_layers: int  # Without a drafter's.
    weights_known: bool
    replicated_bytes: int
    head_row_bytes: int
    expert_bytes: int  # One expert of each layer.
    panel: int
    packing_bytes: int  # The most that a matrix takes on the host while it is packed.
    num_residuals: int
    vision_tensors: int

    def head_rows(self, rank: int, world_size: int) -> int:
        return len(shard_range(self.vocab_size, rank, world_size))

    def weights(self, rank: int, world_size: int) -> int:
        """0 if their size is not known."""
        rows = self.head_rows(rank, world_size)
        head = (rows + -rows % self.panel) * self.head_row_bytes
        experts = len(shard_range(self.num_experts, rank, world_size)) * self.expert_bytes
        return (self.replicated_bytes + head + experts) * self.weights_known


def dry_run(
    folder: Path,
    config: Any,
    headers: Checkpoint | None,
    back_end: str,
    dtype: torch.dtype,
    build_options: BuildOptions,
) -> ModelSizes:
    """Without `headers` it trusts the index's names, and without those, the config."""
    family = FAMILIES[config.model_type]
    names = headers or {renamed(name, family.aliases) for name in read_index(folder)}
    trusted = build_options.speculative == "mtp" or announces_mtp(config)
    outline = MetaCheckpoint(headers, names.__contains__ if names else lambda name: trusted)
    ops = SizeCounter(dtype, cpu_ops.PANEL if back_end == "native" else 1, thorough=bool(headers))
    draft = build_options.draft
    draft_headers = Checkpoint(draft.folder) if draft and has_weights(draft.folder) else None
    draft_outline = MetaCheckpoint(draft_headers, lambda name: False)
    decoder = build_options.build(
        Loader(outline, config, ops, Group()), lambda folder: draft_outline
    )
    if draft_headers and (rest := draft_headers.others({*draft_outline.asked, *BORROWED})):
        raise ModelError(f"The draft model has a tensor {min(rest)} that DFlash has no use for.")
    head = decoder.lm_head.matrix.data
    if build_options.speculative == "mtp" and not decoder.drafter:
        raise ModelError("--speculative mtp needs an MTP head, and this checkpoint has none.")
    return ModelSizes(
        footprint=decoder.footprint(),
        back_end=back_end,
        itemsize=dtype.itemsize,
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        max_context=config.max_position_embeddings,
        num_experts=getattr(config, family.experts_key),
        has_drafter=decoder.drafter is not None,
        gamma=draft.gamma if draft else 0,
        moe_layers=sum(isinstance(layer.mlp, MoE) for layer in decoder.stack.layers),
        weights_known=bool(headers) or not config.quantization_config,
        replicated_bytes=ops.total - ops.in_experts - head.nbytes,
        head_row_bytes=head[0].nbytes,
        expert_bytes=ops.in_experts,
        panel=ops.panel,
        packing_bytes=ops.packing_bytes,
        num_residuals=decoder.embedding.num_residuals,
        vision_tensors=_check_rest(headers, outline, config) if headers else 0,
    )


def _check_rest(headers: Checkpoint, outline: MetaCheckpoint, config: Any) -> int:
    """Refuse a tensor that nothing asked for. Returns how many are a vision tower's."""
    rest = headers.others(set(outline.asked) | {"lm_head.weight"})
    for name, stored in rest.items():
        layer = LAYER.match(name)
        # One more layer is an MTP head. Others mean that the config has too few.
        head = layer and f"{layer[0]}eh_proj.weight" in headers
        if not (head or VISION.match(name) or SPARE.match(name)):
            raise ModelError(
                f"The checkpoint has a tensor {stored} that a {config.model_type} model with its "
                "config.json has no use for, so the model would not be the one that was trained."
            )
    return sum(bool(VISION.match(name)) for name in rest)
