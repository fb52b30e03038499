"""Applies --hf-overrides to a model's config.json."""

from collections.abc import Iterator
from typing import Any

from lockstep.model.errors import ModelError

Json = dict[str, Any]
ROPE_KEYS = ("rope_scaling", "rope_parameters")  # The older name, and the newer.
# The front end reads the last two from the file itself, and `model_type` alone picks the family.
FIXED_KEYS = {"architectures", "model_type", "eos_token_id"}
# The keys of RoPE's settings: those that count without a type of scaling, and the others.
UNSCALED_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
SCALING_KEYS = {
    "factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow",
    "mscale", "mscale_all_dim", "truncate", "low_freq_factor", "high_freq_factor",
}  # fmt: skip
# These say that the positions of text are what they are without images.
IMAGE_KEYS = {"mrope_section", "mrope_interleaved"}


def with_overrides(stored: Json, overrides: Json) -> Json:
    """Return the config with these keys changed. An object is changed key by key."""
    if fixed := {key for key in FIXED_KEYS & overrides.keys() if overrides[key] != stored.get(key)}:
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


def unfamiliar_keys(stored: Json, overrides: Json) -> Iterator[tuple[str, Json]]:
    """Yield each overridden key that the config lacks, together with the other overrides."""
    for key, value in overrides.items():
        inner = stored.get(key)
        if key in ROPE_KEYS:
            known = dict.fromkeys(UNSCALED_KEYS | SCALING_KEYS | IMAGE_KEYS)
            inner = known | (stored.get(ROPE_KEYS[0]) or stored.get(ROPE_KEYS[1]) or {})
        if isinstance(value, dict) and isinstance(inner, dict):
            for name, others in unfamiliar_keys(inner, value):
                yield f"{key}.{name}", overrides | {key: others}
        elif value is not None and key not in (*stored, *ROPE_KEYS, "rope_theta"):
            yield key, {name: each for name, each in overrides.items() if name != key}


def _settle_rope(config: Json, overrides: Json) -> None:
    """Make the keys that depend on changed RoPE settings agree with them."""
    name = next((name for name in ROPE_KEYS if config.get(name)), None)
    if name is None:
        return
    rope = config[name] = dict(config[name])
    given = overrides.get(ROPE_KEYS[0]) or overrides.get(ROPE_KEYS[1]) or {}
    if "type" in given:  # The older name of `rope_type`.
        rope["rope_type"] = given["type"]
    is_scaled = rope.get("rope_type", rope.get("type")) not in (None, "default")
    if not is_scaled and (idle := SCALING_KEYS & given.keys()):
        raise ModelError(
            f"--hf-overrides sets RoPE's {min(idle)}, which needs a type of scaling. Add one, "
            'such as "rope_type": "yarn".'
        )
    if "rope_theta" in overrides and "rope_theta" in rope:
        rope["rope_theta"] = overrides["rope_theta"]
    if "factor" in given and "max_position_embeddings" not in overrides:
        length = rope.setdefault(
            "original_max_position_embeddings", config["max_position_embeddings"]
        )
        config["max_position_embeddings"] = int(length * rope["factor"])
