"""The supported families, by the `model_type` in config.json."""

from collections.abc import Callable
from dataclasses import dataclass

from model.decoder import Decoder
from model.drafters.mtp import MTP
from model.families import glm4_moe, granitemoe, granitemoehybrid, qwen3_next
from model.loader import Loader


@dataclass(frozen=True)
class Family:
    experts_key: str  # The config's name for the number of routed experts.
    build: Callable[[Loader], Decoder]
    # Looks for an MTP head's tensors, and returns what builds it.
    find_mtp: Callable[[Loader], Callable[[Decoder], MTP] | None] | None = None

    def load(self, loader: Loader, with_mtp: bool) -> Decoder:
        decoder = self.build(loader)
        if with_mtp and self.find_mtp and (head := self.find_mtp(loader)):
            decoder.drafter = head(decoder)
        return decoder


_QWEN = Family("num_experts", qwen3_next.build, qwen3_next.find_mtp)
FAMILIES = {
    "glm4_moe": Family("n_routed_experts", glm4_moe.build, glm4_moe.find_mtp),
    "granitemoe": Family("num_local_experts", granitemoe.build),
    "granitemoehybrid": Family("num_local_experts", granitemoehybrid.build),
    "qwen3_next": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_5_moe_text": _QWEN,
}
