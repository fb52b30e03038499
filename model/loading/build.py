"""What to build beside a family's own layers. The survey and the real load both go by it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from model.decoder import Decoder
from model.drafters.dflash import DFlash, DraftModel
from model.drafters.self_draft import SelfDrafter
from model.families import FAMILIES
from model.loading.checkpoint import Checkpoint
from model.loading.loader import Loader


@dataclass(frozen=True)
class BuildOptions:
    speculative: str = "off"  # A value of --speculative.
    draft: DraftModel | None = None
    int8: bool = False

    def build(self, loader: Loader, open_draft: Callable[[Path], Checkpoint]) -> Decoder:
        loader.ops.int8 = self.int8
        with_mtp = self.speculative in ("auto", "mtp") and not self.draft
        decoder = FAMILIES[loader.config.model_type].load(loader, with_mtp)
        parts = decoder.embedding, decoder.stack, decoder.lm_head
        if draft := self.draft:
            checkpoint = open_draft(draft.folder)
            own = replace(loader, checkpoint=checkpoint, config=draft.config, norm_offset=0.0)
            decoder.drafter = DFlash.load(own, draft, *parts)
        elif self.speculative == "self":
            decoder.drafter = SelfDrafter.of(*parts)
        return decoder
