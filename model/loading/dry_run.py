"""Finds what a model will need, by building it without its weights.

The family's own code does the building, so the sizes cannot differ from those of a real load.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch

from lockstep.collectives.expert_placement import shard_range
from lockstep.collectives.group import Group
from lockstep.model.config import ModelConfig
from lockstep.model.errors import ModelError
from lockstep.model.families import FAMILIES
from lockstep.model.footprint import Footprint
from lockstep.model.kernels.cpu import ops as cpu_ops
from lockstep.model.kernels.packing import GPU_VALUES_PER_GATHER
from lockstep.model.layers.moe import MoE
from lockstep.model.loading.build import BuildOptions
from lockstep.model.loading.checkpoint import Checkpoint, apply_aliases, has_weights, read_index
from lockstep.model.loading.declared import DeclaredFormatLoader
from lockstep.model.loading.loader import LM_HEAD, Loader
from lockstep.model.loading.meta import MetaCheckpoint, SizeCounter
from lockstep.model.quantization.readers import IGNORED_TENSOR, has_weight

VISION_TENSOR = re.compile(r"(model\.)?visual\.")
# A drafter's tensors, which may not be wanted, and buffers that older checkpoints hold.
OPTIONAL_TENSOR = re.compile(r"mtp\.|.*\.rotary_emb\.inv_freq")
LAYER_PREFIX = re.compile(r"model\.layers\.(\d+)\.")
# Of the tensors that a checkpoint may or may not have, these are not an MTP module's.
ALTERNATIVE_TENSOR = re.compile(r"lm_head\.|.*\.gate_up_proj")
# A draft model uses the target model's copies of these, even if it has its own.
SHARED_WITH_TARGET = ("embed_tokens.weight", LM_HEAD)


@dataclass(frozen=True)
class ModelSizes:
    """All that the memory plan knows of a model, as the largest shard of a replica has it."""

    footprint: Footprint
    back_end: str
    itemsize: int  # Bytes in a value of the model's dtype.
    hidden_size: int
    vocab_size: int
    max_context: int
    num_experts: int
    has_drafter: bool
    gamma: int  # With a draft model, the drafts in its block; otherwise 0.
    num_layers: int  # A drafter's are not counted, here or in `moe_layers`.
    moe_layers: int
    dense_bytes: int  # The weights other than the routed experts and the LM head.
    lm_head_row_bytes: int  # One row of the LM head.
    expert_bytes: int  # One expert of each layer.
    panel: int  # The back end pads a weight's rows to a multiple of this.
    packing_bytes: int  # The most that one weight takes on the host while it is packed.
    num_residuals: int
    num_redundant_experts: int = 0
    # The number of its values as stored. Without headers, packed ones count as if unpacked.
    largest_tensor: int = field(default=0, compare=False)

    @property
    def num_placed_experts(self) -> int:
        """A layer's experts on all ranks together, with their copies."""
        return self.num_experts + self.num_redundant_experts

    def lm_head_rows(self, rank: int, world_size: int) -> int:
        """Return the number of rows in that rank's shard of the LM head."""
        return len(shard_range(self.vocab_size, rank, world_size))

    def weights(self, rank: int, world_size: int) -> int:
        """Return the bytes of that rank's weights."""
        rows = self.lm_head_rows(rank, world_size)
        lm_head = (rows + -rows % self.panel) * self.lm_head_row_bytes
        experts = len(shard_range(self.num_placed_experts, rank, world_size)) * self.expert_bytes
        return self.dense_bytes + lm_head + experts


class StoredTensors(NamedTuple):
    """What a checkpoint's headers have said, which is enough to size it again."""

    types: dict[str, str]  # Of the tensors whose presence or type the build has asked about.
    vision_tensors: int  # How many are skipped as a vision tower's.


@dataclass
class ModelSizer:
    """Sizes one model, for any number of ranks that share a replica.

    Without `stored`, each weight is taken to have the format that the config declares for it.
    """

    folder: Path
    config: ModelConfig
    back_end: str
    dtype: torch.dtype
    build_options: BuildOptions
    stored: StoredTensors | None = None
    _sizes: dict[int, ModelSizes] = field(default_factory=dict, init=False)

    def checked_against(self, headers: Checkpoint | None) -> "ModelSizer":
        """Check every tensor's shape and type, if there are headers, and size by what they say."""
        if headers is None:
            return self
        checkpoint = MetaCheckpoint(headers, headers.__contains__)
        draft = self.build_options.draft
        draft_headers = Checkpoint(draft.folder) if draft and has_weights(draft.folder) else None
        draft_checkpoint = MetaCheckpoint(draft_headers, lambda name: False)
        ops = self._counter(read_every_expert=True)
        whole = self._build(Loader(checkpoint, self.config, ops, Group()), draft_checkpoint)
        if draft_headers and (
            unused := draft_headers.all_except({*draft_checkpoint.requested, *SHARED_WITH_TARGET})
        ):
            raise ModelError(
                f"The draft model has a tensor {min(unused)} that DFlash has no use for."
            )
        vision_tensors = _check_unused(headers, checkpoint.requested, self.config)
        checked = replace(self, stored=StoredTensors(checkpoint.types, vision_tensors))
        checked._sizes[1] = whole
        return checked

    def __call__(self, tp_size: int = 1) -> ModelSizes:
        if tp_size not in self._sizes:
            sizes = self._build(self._loader(tp_size), MetaCheckpoint(None, lambda name: False))
            # The host holds a whole weight while it cuts a shard from it.
            packing_bytes = (self() if tp_size > 1 else sizes).packing_bytes
            self._sizes[tp_size] = replace(sizes, packing_bytes=packing_bytes)
        return self._sizes[tp_size]

    def _counter(self, read_every_expert: bool = False) -> SizeCounter:
        panel = cpu_ops.PANEL if self.back_end == "native" else 1
        values_per_gather = GPU_VALUES_PER_GATHER if self.back_end == "triton" else 0
        return SizeCounter(self.dtype, panel, read_every_expert, values_per_gather)

    def _loader(self, tp_size: int) -> Loader[ModelConfig]:
        config, ops, last_rank = self.config, self._counter(), Group(tp_size - 1, tp_size)
        if self.stored:
            types = self.stored.types
            return Loader(MetaCheckpoint(None, types.__contains__, types), config, ops, last_rank)
        aliases = FAMILIES[config.model_type].aliases
        index = {apply_aliases(name, aliases): name for name in read_index(self.folder)}
        contains = index.__contains__ if index else _likely_tensors(config, self.build_options)
        return DeclaredFormatLoader(
            MetaCheckpoint(None, contains), config, ops, last_rank, aliases=aliases, index=index
        )

    def _build(self, loader: Loader[ModelConfig], draft_checkpoint: Checkpoint) -> ModelSizes:
        config, options = self.config, self.build_options
        ops, checkpoint = loader.ops, loader.checkpoint
        assert isinstance(ops, SizeCounter) and isinstance(checkpoint, MetaCheckpoint)
        decoder = options.build(loader, lambda folder: draft_checkpoint)
        if options.speculative == "mtp" and not decoder.drafter:
            raise ModelError("--speculative mtp needs an MTP head, and this checkpoint has none.")
        if options.num_redundant_experts and not decoder.is_sparse:
            raise ModelError(
                "--num-redundant-experts is not for a dense model, which has no experts."
            )
        lm_head = decoder.lm_head.weight.data
        return ModelSizes(
            footprint=decoder.footprint(),
            back_end=self.back_end,
            itemsize=self.dtype.itemsize,
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
            max_context=config.max_position_embeddings,
            num_experts=config.num_experts,
            has_drafter=decoder.drafter is not None,
            gamma=options.draft.gamma if options.draft else 0,
            num_layers=len(decoder.stack.layers),
            moe_layers=sum(isinstance(layer.mlp, MoE) for layer in decoder.stack.layers),
            dense_bytes=ops.total_bytes - ops.expert_bytes - lm_head.nbytes,
            lm_head_row_bytes=lm_head[0].nbytes,
            expert_bytes=ops.expert_bytes,
            panel=ops.panel,
            packing_bytes=ops.packing_bytes,
            num_residuals=decoder.embedding.num_residuals,
            num_redundant_experts=options.num_redundant_experts,
            largest_tensor=max(map(math.prod, checkpoint.requested.values())),
        )


def is_drafters(name: str, config: ModelConfig) -> bool:
    """Return whether a tensor is an MTP module's, and so changes no answer."""
    layer = LAYER_PREFIX.match(name)
    return int(layer[1]) >= config.num_hidden_layers if layer else name.startswith("mtp.")


def _likely_tensors(config: ModelConfig, build_options: BuildOptions) -> Callable[[str], bool]:
    """Return a guess at whether the checkpoint has a tensor, for when even its index is missing.

    The only tensors that matter to the sizes are an MTP module's, so the config and the options
    decide.
    """
    has_mtp = build_options.speculative == "mtp" or config.announces_mtp
    return lambda name: has_mtp and not ALTERNATIVE_TENSOR.match(name)


def _is_zero_bias(headers: Checkpoint, name: str, used: dict[str, tuple[int, ...]]) -> bool:
    """Return whether this is one of the zero biases that AutoGPTQ gives layers that have none."""
    module, _, key = name.rpartition(".")
    if key != "bias" or f"{module}.qweight" not in used:
        return False
    if not headers.holds(name):  # A host that has its values checks them.
        return True
    _, out_features = used[f"{module}.scales"]
    return not headers.read(name, (out_features,)).any()


def _check_unused(
    headers: Checkpoint, used: dict[str, tuple[int, ...]], config: ModelConfig
) -> int:
    """Refuse a tensor that nothing asked for, and return how many belong to a vision tower."""
    unused = headers.all_except(set(used))
    for name, stored_name in unused.items():
        if IGNORED_TENSOR.match(name) or _is_zero_bias(headers, name, used):
            continue
        layer = LAYER_PREFIX.match(name)
        # An extra layer may be an MTP module. Any other means that the config has too few layers.
        is_mtp = layer and has_weight(headers, f"{layer[0]}eh_proj")
        if not (is_mtp or VISION_TENSOR.match(name) or OPTIONAL_TENSOR.match(name)):
            raise ModelError(
                f"The checkpoint has a tensor {stored_name} that a {config.model_type} model with "
                "its config.json has no use for, so the model would not be the one that was "
                "trained."
            )
    return sum(bool(VISION_TENSOR.match(name)) for name in unused)
