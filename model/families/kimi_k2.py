"""Kimi K2, which has DeepSeek-V3's layers, and K2.5, which has them beside a vision tower."""

from dataclasses import dataclass
from typing import ClassVar

from lockstep.model.families import deepseek_v3
from lockstep.model.families.base import Family, beside_vision_tower

K25_ALIASES = beside_vision_tower("mm_projector")


@dataclass(frozen=True, kw_only=True)
class KimiK2Config(deepseek_v3.DeepseekV3Config):
    parse_as: ClassVar[str | None] = "deepseek_v3"


FAMILY = Family(KimiK2Config, deepseek_v3.build, deepseek_v3.load_mtp)
K25_FAMILY = Family(deepseek_v3.DeepseekV3Config, deepseek_v3.build, aliases=K25_ALIASES)
