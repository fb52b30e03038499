"""Builds a model with its drafter. The dry run and the real load both go through here."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lockstep.model.config import ModelConfig
from lockstep.model.decoder import Decoder
from lockstep.model.drafters.dflash import DFlash, DraftModel
from lockstep.model.drafters.self_draft import SelfDrafter
from lockstep.model.families import FAMILIES
from lockstep.model.kernels.kv_cache import FP8_CACHE
from lockstep.model.loading.checkpoint import Checkpoint
from lockstep.model.loading.loader import Loader
from lockstep.model.quantization.rounding import ON_LOAD_FORMATS


@dataclass(frozen=True)
class BuildOptions:
    """The options that change which weights are loaded, or how they and the cache are stored."""

    speculative: str = "off"  # A value of --speculative.
    draft: DraftModel | None = None
    quantization: str | None = None  # A value of --quantization.
    fp8_cache: bool = False
    num_redundant_experts: int = 0

    def build(
        self, loader: Loader[ModelConfig], open_draft: Callable[[Path], Checkpoint]
    ) -> Decoder:
        """Build the decoder. `open_draft` opens the draft model's checkpoint, if there is one."""
        if self.quantization:
            loader.ops.quantize_to = ON_LOAD_FORMATS[self.quantization]
        if self.fp8_cache:
            loader.ops.kv_dtype = FP8_CACHE
        loader.num_redundant_experts = self.num_redundant_experts
        family = FAMILIES[loader.config.model_type]
        decoder = family.build(loader)
        target = decoder.embedding, decoder.stack, decoder.lm_head
        if draft := self.draft:
            draft_loader = Loader(open_draft(draft.folder), draft.config, loader.ops, loader.group)
            decoder.drafter = DFlash.load(draft_loader, draft.gamma, *target)
        elif self.speculative == "self":
            decoder.drafter = SelfDrafter.of(*target)
        elif self.speculative in ("auto", "mtp") and family.load_mtp:
            decoder.drafter = family.load_mtp(loader, decoder)
        return decoder
