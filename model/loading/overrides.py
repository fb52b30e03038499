"""Applies --hf-overrides to a model's config.json."""

from typing import Any

from lockstep.model.errors import ModelError

Json = dict[str, Any]
ROPE_KEYS = ("rope_scaling", "rope_parameters")  # The older name, and the newer.
# The front end reads these from the file itself.
FIXED_KEYS = {"model_type", "eos_token_id"}


def with_overrides(stored: Json, overrides: Json) -> Json:
    """Return the config with these keys changed. An object is changed key by key."""
    if fixed := FIXED_KEYS & overrides.keys():
        raise ModelError(f"--hf-overrides cannot change {min(fixed)}. Edit config.json instead.")
    config = dict(stored)
    for key, value in overrides.items():
        if key in ROPE_KEYS:
            key = next((name for name in ROPE_KEYS if stored.get(name)), key)
        if isinstance(value, dict) and isinstance(config.get(key), dict):
            value = with_overrides(config[key], value)
        config[key] = value
    if overrides.keys() & {*ROPE_KEYS, "rope_theta"}:
        if "text_config" in stored:
            raise ModelError("--hf-overrides must put this model's RoPE settings in text_config.")
        _settle_rope(config, overrides)
    return config


def _settle_rope(config: Json, overrides: Json) -> None:
    """Make the keys that depend on changed RoPE settings agree with them."""
    name = next((name for name in ROPE_KEYS if config.get(name)), None)
    if name is None:
        return
    rope = config[name] = dict(config[name])
    given = overrides.get(ROPE_KEYS[0]) or overrides.get(ROPE_KEYS[1]) or {}
    if "type" in given:  # The older name of `rope_type`.
        rope["rope_type"] = given["type"]
    if "rope_theta" in overrides and "rope_theta" in rope:
        rope["rope_theta"] = overrides["rope_theta"]
    if "factor" in given and "max_position_embeddings" not in overrides:
        length = rope.setdefault(
            "original_max_position_embeddings", config["max_position_embeddings"]
        )
        config["max_position_embeddings"] = int(length * rope["factor"])
