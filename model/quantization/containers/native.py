"""The formats that publishers release their own models in: `fp8`, and gpt-oss's `mxfp4`."""

from typing import Any

from lockstep.model.quantization.schemes import (
    MXFP4_SCHEME,
    PER_TENSOR,
    ROUTED_EXPERTS,
    ROUTERS,
    Modules,
    Rule,
    check_among,
    checked_block,
    fp8_scheme,
)

E4M3_SPELLINGS = ("e4m3", "float8_e4m3fn", "e4m3fn")
# FP8 checkpoints leave these as they are, and often do not say so: the head, an MTP module's
# projection, the gates of recurrent layers and shared experts, and what scores or compresses keys.
LEFT_IN_FLOATS = (
    ROUTERS,
    "(lm_)?head",
    r"eh_proj|mtp\.fc",
    "in_proj_(a|b|ba)|shared_expert_gate",
    r"weights_proj|compressor\.\w+",
)
FP8_LAYERS = Modules.matching(rf"(?!(.*\.)?({'|'.join(LEFT_IN_FLOATS)})$)")


def fp8_rules(given: dict[str, Any], model_keys: dict[str, Any]) -> list[Rule]:
    """Read an FP8 config. `model_keys` is the rest of config.json."""
    check_among("fp8", "fmt", given.get("fmt") or "e4m3", E4M3_SPELLINGS)
    activations = given.get("activation_scheme")
    check_among("fp8", "activation_scheme", activations, ("dynamic", "static", None))
    block = PER_TENSOR
    if (block_size := given.get("weight_block_size")) is not None:
        block = checked_block("fp8", "weight_block_size", block_size)
    ignored = _ignored(given)
    rules = [Rule(fp8_scheme(block), FP8_LAYERS, ignored)]
    if model_keys.get("expert_dtype") == "fp4":  # As in DeepSeek-V4.
        rules.insert(0, Rule(MXFP4_SCHEME, ROUTED_EXPERTS, ignored))
    return rules


def mxfp4_rules(given: dict[str, Any]) -> list[Rule]:
    return [Rule(MXFP4_SCHEME, ROUTED_EXPERTS, _ignored(given))]


def _ignored(given: dict[str, Any]) -> Modules:
    listed = given.get("modules_to_not_convert") or given.get("ignored_layers")
    return Modules.containing(map(str, listed) if isinstance(listed, list) else ())
