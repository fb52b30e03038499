"""Reads config.json, and refuses what the layers would otherwise compute wrongly."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from model.errors import ModelError
from model.families import FAMILIES


def read_config(folder: Path, ranks: int) -> Any:
    path = folder / "config.json"
    try:
        family = json.loads(path.read_bytes())["model_type"]
        if family not in FAMILIES:
            raise ModelError(
                f"The model family {family!r} is not supported. Supported: {', '.join(FAMILIES)}."
            )
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ModelError:
        raise
    except Exception as error:  # Transformers validates fields with errors of many types.
        raise ModelError(f"Cannot read {path}: {type(error).__name__}: {error}") from None

    supported = {
        "hidden_act": (config.hidden_act, "silu"),
        "rope_type": (config.rope_parameters["rope_type"], "default"),
        "quantization_config": (getattr(config, "quantization_config", None), None),
    }
    for key, (found, wanted) in supported.items():
        if found != wanted:
            raise ModelError(f"{path} has {key} {found!r}, which is not supported.")
    experts = getattr(config, FAMILIES[family].experts_key)
    if ranks > experts:
        raise ModelError(
            f"There are {ranks} ranks but only {experts} experts. Use at most {experts} ranks."
        )
    groups, kept = getattr(config, "n_group", 1), getattr(config, "topk_group", 1)
    if not 1 <= kept <= groups or experts % groups or (kept < groups and experts < 2 * groups):
        raise ModelError(f"{path} keeps {kept} of {groups} groups of {experts} experts in all.")
    if not 1 <= config.num_experts_per_tok <= (eligible := experts // groups * kept):
        raise ModelError(f"{path} routes to {config.num_experts_per_tok} of {eligible} experts.")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ModelError(f"{path} has a number of query heads that its KV heads do not divide.")
    return config


def choose_dtype(name: str, config: Any) -> torch.dtype:
    """`name` is a value of --dtype."""
    if name == "auto":
        return torch.float32 if config.dtype is torch.float32 else torch.bfloat16
    return {"bfloat16": torch.bfloat16, "float32": torch.float32}[name]
