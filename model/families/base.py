"""What each family's file gives to the rest of the code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from lockstep.model.config import ModelConfig
from lockstep.model.decoder import Decoder
from lockstep.model.drafters.mtp import MTP
from lockstep.model.loading.checkpoint import Aliases
from lockstep.model.loading.loader import Loader

Config = TypeVar("Config", bound=ModelConfig)


def beside_vision_tower(projector: str) -> Aliases:
    """Return the aliases of a language model that is nested beside a tower and its projector."""
    return (
        (r"^language_model\.", ""),
        (r"^model\.language_model\.", "model."),
        (rf"^(model\.)?(vision_tower|{projector})\.", r"visual.\2."),
    )


@dataclass(frozen=True)
class Family(Generic[Config]):
    """A model architecture: how to read its config, and how to build it from a checkpoint."""

    config: type[Config]
    build: Callable[[Loader[Config]], Decoder]
    # Builds the decoder's MTP module, or returns None if the checkpoint has no tensors for one.
    load_mtp: Callable[[Loader[Config], Decoder], MTP | None] | None = None
    # Rewrites the names in checkpoints to those that `build` asks for.
    aliases: Aliases = ()
    # Whether its published FP8 checkpoints hold the routed experts in FP4. Benchmarks copy that.
    fp4_experts: bool = False
