"""The supported model families, by the `model_type` in config.json.

A family is one file, with its config, its checks, its tensor names and its builder, and one line
here. qwen3_moe.py is a short one to start from.
"""

from typing import Any

from model.families import (
    deepseek_v3,
    deepseek_v4,
    glm4_moe,
    granitemoe,
    granitemoehybrid,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
)
from model.families.base import Family

FAMILIES: dict[str, Family[Any]] = {
    "deepseek_v3": deepseek_v3.FAMILY,
    "deepseek_v4": deepseek_v4.FAMILY,
    "glm4_moe": glm4_moe.FAMILY,
    "granitemoe": granitemoe.FAMILY,
    "granitemoehybrid": granitemoehybrid.FAMILY,
    "qwen3_5_moe": qwen3_5_moe.FAMILY,
    "qwen3_5_moe_text": qwen3_5_moe.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_next": qwen3_next.FAMILY,
}
