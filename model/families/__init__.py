"""The supported families, by the `model_type` in config.json."""

from collections.abc import Callable
from dataclasses import dataclass

from model.decoder import Decoder
from model.drafters.mtp import MTP
from model.families import glm4_moe, granitemoe
from model.loader import Loader


@dataclass(frozen=True)
class Family:
    experts_key: str  # The config's name for the number of routed experts.
    build: Callable[[Loader], Decoder]
    # Looks for an MTP head's tensors, and returns what builds it.
    find_mtp: Callable[[Loader], Callable[[Decoder], MTP] | None] | None = None


FAMILIES = {
    "glm4_moe": Family("n_routed_experts", glm4_moe.build, glm4_moe.find_mtp),
    "granitemoe": Family("num_local_experts", granitemoe.build),
}
