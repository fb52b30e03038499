"""The supported model families, by the `model_type` in config.json.

A family is one file, with its config, its checks, its tensor names and its builder, and one line
here. mixtral.py is a short one to start from.
"""

from typing import Any

from lockstep.model.families import (
    deepseek_v3,
    deepseek_v4,
    deepseek_v32,
    glm4_moe,
    glm5_next,
    gpt_oss,
    granite,
    granitemoe,
    granitemoehybrid,
    hy_v3,
    hy_v4,
    kimi_k2,
    kimi_linear,
    llama,
    mimo_v2_flash,
    minimax_m2,
    mistral,
    mistral4,
    mixtral,
    nemotron_h,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
)
from lockstep.model.families.base import Family

FAMILIES: dict[str, Family[Any]] = {
    "deepseek_v3": deepseek_v3.FAMILY,
    "deepseek_v32": deepseek_v32.FAMILY,
    "deepseek_v4": deepseek_v4.FAMILY,
    "glm4_moe": glm4_moe.FAMILY,
    "glm4_moe_lite": deepseek_v3.FAMILY,
    "glm5_next": glm5_next.FAMILY,
    "glm5_next_text": glm5_next.FAMILY,
    "glm_moe_dsa": deepseek_v32.GLM_FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "granite": granite.FAMILY,
    "granitemoe": granitemoe.FAMILY,
    "granitemoehybrid": granitemoehybrid.FAMILY,
    "hy_v3": hy_v3.FAMILY,
    "hy_v4": hy_v4.FAMILY,
    "kimi_k2": kimi_k2.FAMILY,
    "kimi_k25": kimi_k2.K25_FAMILY,
    "kimi_linear": kimi_linear.FAMILY,
    "llama": llama.FAMILY,
    "mimo_v2_flash": mimo_v2_flash.FAMILY,
    "minimax_m2": minimax_m2.FAMILY,
    "mistral": mistral.FAMILY,
    "mistral4": mistral4.FAMILY,
    "mixtral": mixtral.FAMILY,
    "nemotron_h": nemotron_h.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_5": qwen3_5.FAMILY,
    "qwen3_5_moe": qwen3_5_moe.FAMILY,
    "qwen3_5_moe_text": qwen3_5_moe.FAMILY,
    "qwen3_5_text": qwen3_5.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_next": qwen3_next.FAMILY,
}
