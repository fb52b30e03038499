"""The config of NVIDIA's ModelOpt, which is in config.json or in a file of its own."""

import fnmatch
import json
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

from msgspec import Struct

from lockstep.model.errors import ConfigError, ModelError
from lockstep.model.quantization.schemes import (
    DEFAULT_BLOCK,
    LINEAR_LAYERS,
    NVFP4_SCHEME,
    PER_CHANNEL,
    PER_TENSOR,
    ROUTED_EXPERTS,
    Modules,
    Rule,
    Scheme,
    check_among,
    fp8_scheme,
    parse,
)

NAME = "ModelOpt"
CONFIG_FILE = "hf_quant_config.json"
MIXED = "MIXED_PRECISION"
SCHEMES = {
    "NVFP4": NVFP4_SCHEME,
    "W4A16_NVFP4": NVFP4_SCHEME,
    "FP8": fp8_scheme(PER_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": fp8_scheme(PER_CHANNEL),
    "FP8_PB_WO": fp8_scheme(DEFAULT_BLOCK),
}


class Layer(Struct):
    quant_algo: str | None = None
    group_size: int | None = None


class Config(Layer):
    moe_quant_algo: str | None = None
    quantized_layers: dict[str, Layer] | None = None
    exclude_modules: list[str] | None = None  # config.json calls this `ignore`.
    ignore: list[str] | None = None


def describes(given: dict[str, Any]) -> bool:
    """Return whether a `quantization_config` has ModelOpt's keys."""
    return any(key in given for key in ("quant_algo", "moe_quant_algo", "quantization"))


def rules(folder: Path, given: dict[str, Any]) -> list[Rule]:
    """Read ModelOpt's keys from `given`, or else from its own file if the folder has one."""
    path = folder / CONFIG_FILE
    if describes(given):
        return _rules(given)
    if not path.exists():
        return []
    try:
        return _rules(parse(json.loads(path.read_bytes()), dict[str, Any]))
    except ConfigError as error:
        raise ModelError(f"{path} {error}") from None
    except (ValueError, OSError) as error:
        raise ModelError(f"Cannot read {path}: {error}") from None


def _rules(given: dict[str, Any]) -> list[Rule]:
    config = parse(given.get("quantization", given), Config)
    ignored = _modules(config.exclude_modules or config.ignore or [])
    if config.quantized_layers:
        names = defaultdict(list)
        for name, layer in config.quantized_layers.items():
            names[_scheme("quant_algo", layer.quant_algo, layer.group_size)].append(name)
        return [Rule(scheme, _modules(listed)) for scheme, listed in names.items()]
    if config.moe_quant_algo:
        scheme = _scheme("moe_quant_algo", config.moe_quant_algo, config.group_size)
        return [Rule(scheme, ROUTED_EXPERTS, ignored)]
    if config.quant_algo == MIXED:
        raise ConfigError(f"has quant_algo {MIXED!r}, but lists no quantized_layers.")
    if config.quant_algo is None:  # It quantises only the KV cache.
        return []
    scheme = _scheme("quant_algo", config.quant_algo, config.group_size)
    return [Rule(scheme, LINEAR_LAYERS, ignored)]


def _scheme(key: str, algorithm: str | None, group_size: int | None) -> Scheme:
    name = str(algorithm).upper()
    check_among(NAME, key, name, SCHEMES)
    scheme = SCHEMES[name]
    if group_size and scheme.format.group_size:
        check_among(NAME, f"{name} and group_size", group_size, [scheme.format.group_size])
    return scheme


def _modules(globs: Collection[str]) -> Modules:
    patterns = (fnmatch.translate(glob) for glob in globs if "*" in glob)
    return Modules.matching(*patterns, names=(glob for glob in globs if "*" not in glob))
