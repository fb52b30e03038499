"""Reads each container's config into a `QuantizationConfig`, and refuses what is not served."""

from pathlib import Path
from typing import Any

from lockstep.model.errors import ConfigError
from lockstep.model.quantization.containers import awq_gptq, compressed_tensors, modelopt, native
from lockstep.model.quantization.schemes import QuantizationConfig

METHODS = ("fp8", "mxfp4", "compressed-tensors", "modelopt", "awq", "gptq")


def read_quantization_config(folder: Path, stored: dict[str, Any]) -> QuantizationConfig | None:
    """Read how the model in `folder`, whose config.json holds `stored`, is quantised."""
    # A multimodal checkpoint may have these keys with its language model's.
    keys = (stored.get("text_config") or {}) | {k: v for k, v in stored.items() if v}
    given = keys.get("quantization_config") or {}
    if not isinstance(given, dict):
        given = {"quant_method": given}
    method = given.get("quant_method")
    match method.lower() if isinstance(method, str) else method:
        case "fp8":
            # ModelOpt may have quantised some modules of an FP8 checkpoint again.
            rules = modelopt.rules(folder, given) + native.fp8_rules(given, keys)
        case "mxfp4":
            rules = native.mxfp4_rules(given)
        case "compressed-tensors":
            rules = compressed_tensors.rules(given, keys.get("dtype") or keys.get("torch_dtype"))
        case "awq":
            return awq_gptq.read_awq(given)
        case "gptq":
            return awq_gptq.read_gptq(given)
        case "modelopt" | "modelopt_fp4" | "modelopt_mixed":
            if not (modelopt.describes(given) or (folder / modelopt.CONFIG_FILE).exists()):
                raise ConfigError(f"has no quant_algo, and no {modelopt.CONFIG_FILE} beside it.")
            rules = modelopt.rules(folder, given)
        case None if not given or modelopt.describes(given):
            rules = modelopt.rules(folder, given)
        case _:
            raise ConfigError(
                f"has a quantization_config with quant_method {method!r}, which is not supported. "
                f"Supported: {', '.join(METHODS)}."
            )
    return QuantizationConfig(tuple(rules)) if rules else None
