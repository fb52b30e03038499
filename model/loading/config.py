"""Reads config.json, and refuses what the layers would otherwise compute wrongly."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from model.errors import ModelError
from model.families import FAMILIES
from model.layers.rotary import ROPE_TYPES
from model.quantization.readers import check_quantization

MAX_TAPS = 16  # Mirrored in csrc/recurrent.h.
MAX_STREAMS = 8  # Mirrored in csrc/hyper_connections.h.
LAYER_TYPES = {"full_attention", "linear_attention"}
# The keys that give a recurrent layer's key heads, value heads and convolution width.
RECURRENT_KEYS = (
    ("linear_num_key_heads", "linear_num_value_heads", "linear_conv_kernel_dim"),
    ("mamba_n_groups", "mamba_n_heads", "mamba_d_conv"),
)
MTP_KEYS = ("num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers")


def read_config(folder: Path, ranks: int) -> Any:
    """The language model's part of it."""
    path = folder / "config.json"
    try:
        stored = json.loads(path.read_bytes())
        family = stored["model_type"]
        if family not in FAMILIES:
            raise ModelError(
                f"The model family {family!r} is not supported. Supported: {', '.join(FAMILIES)}."
            )
        if check := FAMILIES[family].check:
            check(stored)
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ModelError:
        raise
    except Exception as error:  # Transformers validates fields with errors of many types.
        raise ModelError(f"Cannot read {path}: {type(error).__name__}: {error}") from None

    config = whole.get_text_config()
    config.dtype = config.dtype or whole.dtype
    config.tie_word_embeddings = whole.tie_word_embeddings
    config.quantization_config = getattr(whole, "quantization_config", None)
    for key, wanted in ({"hidden_act": "silu"} | FAMILIES[family].fixed).items():
        if (found := getattr(config, key, None)) not in (None, wanted):
            raise ModelError(f"{path} has {key} {found!r}, which is not supported.")
    _check_rotary(config, path)
    check_quantization(config.quantization_config, path)
    experts = getattr(config, FAMILIES[family].experts_key)
    if not experts:
        raise ModelError(f"{path} has no experts. Lockstep serves mixture-of-experts models only.")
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
    if not 1 <= getattr(config, "hc_mult", 1) <= MAX_STREAMS:
        raise ModelError(
            f"{path} has hc_mult {config.hc_mult}; at most {MAX_STREAMS} are supported."
        )
    _check_recurrent(config, path)
    return config


def _check_rotary(config: Any, path: Path) -> None:
    rope = config.rope_parameters
    for each in [rope] if "rope_type" in rope else rope.values():
        if each["rope_type"] not in ROPE_TYPES:
            raise ModelError(f"{path} has rope_type {each['rope_type']!r}, which is not supported.")


def _check_recurrent(config: Any, path: Path) -> None:
    kinds = () if hasattr(config, "compress_rates") else getattr(config, "layer_types", None) or ()
    if unknown := set(kinds) - LAYER_TYPES:
        raise ModelError(f"{path} has layers of type {min(unknown)!r}, which is not supported.")
    for keys in RECURRENT_KEYS:
        key_heads, heads, taps = (getattr(config, key, 1) or 0 for key in keys)
        if min(key_heads, heads) < 1 or heads % key_heads:
            raise ModelError(f"{path} has {keys[0]} {key_heads}, which must divide {keys[1]}.")
        if not 1 <= taps <= MAX_TAPS:
            raise ModelError(f"{path} has {keys[2]} {taps}, but 1 to {MAX_TAPS} are supported.")


def announces_mtp(config: Any) -> bool:
    return any(getattr(config, key, 0) for key in MTP_KEYS)


def choose_dtype(name: str, config: Any) -> torch.dtype:
    """`name` is a value of --dtype."""
    if name == "auto":
        return torch.float32 if config.dtype is torch.float32 else torch.bfloat16
    return {"bfloat16": torch.bfloat16, "float32": torch.float32}[name]
