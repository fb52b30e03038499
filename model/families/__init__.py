"""The supported families, by the `model_type` in config.json."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from model.decoder import Decoder
from model.drafters.mtp import MTP
from model.families import (
    deepseek_v3,
    deepseek_v4,
    glm4_moe,
    granitemoe,
    granitemoehybrid,
    names,
    qwen3_moe,
    qwen3_next,
)
from model.loading.checkpoint import Aliases
from model.loading.loader import Loader


@dataclass(frozen=True)
class Family:
    experts_key: str  # The config's name for the number of routed experts.
    build: Callable[[Loader], Decoder]
    # Looks for an MTP head's tensors, and returns what builds it.
    find_mtp: Callable[[Loader], Callable[[Decoder], MTP] | None] | None = None
    aliases: Aliases = ()
    # Keys of its config that the layers can honour with only one value.
    fixed: dict[str, object] = field(default_factory=dict)
    # Looks at config.json as it is stored, and raises if it cannot be served.
    check: Callable[[dict[str, Any]], None] | None = None

    def load(self, loader: Loader, with_mtp: bool) -> Decoder:
        decoder = self.build(loader)
        if with_mtp and self.find_mtp and (head := self.find_mtp(loader)):
            decoder.drafter = head(decoder)
        return decoder


_QWEN = Family("num_experts", qwen3_next.build, qwen3_next.find_mtp, names.QWEN3_5)
FAMILIES = {
    "deepseek_v3": Family(
        "n_routed_experts",
        deepseek_v3.build,
        deepseek_v3.find_mtp,
        fixed={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    ),
    "deepseek_v4": Family(
        "n_routed_experts",
        deepseek_v4.build,
        deepseek_v4.find_mtp,
        names.DEEPSEEK_V4,
        fixed={"scoring_func": "sqrtsoftplus", "n_shared_experts": 1, "num_key_value_heads": 1},
        check=deepseek_v4.check_ratios,
    ),
    "glm4_moe": Family("n_routed_experts", glm4_moe.build, glm4_moe.find_mtp),
    "granitemoe": Family("num_local_experts", granitemoe.build, aliases=names.GRANITE),
    "granitemoehybrid": Family(
        "num_local_experts",
        granitemoehybrid.build,
        aliases=names.GRANITE,
        fixed={"time_step_limit": (0.0, math.inf)},
    ),
    "qwen3_5_moe": _QWEN,
    "qwen3_5_moe_text": _QWEN,
    "qwen3_moe": Family("num_experts", qwen3_moe.build, fixed={"use_sliding_window": False}),
    "qwen3_next": _QWEN,
}
