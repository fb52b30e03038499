"""The config of compressed-tensors, which llm-compressor writes."""

from typing import Any

from msgspec import Struct, field

from lockstep.model.quantization.encodings import BFLOAT16_SCALES, FLOAT16_SCALES, FLOAT32_SCALES
from lockstep.model.quantization.schemes import (
    LINEAR_LAYERS,
    MXFP4_SCHEME,
    NVFP4_SCHEME,
    PER_CHANNEL,
    PER_TENSOR,
    Modules,
    Rule,
    Scheme,
    Shape,
    check_among,
    check_bits,
    checked_block,
    fp8_scheme,
    integer_scheme,
    parse,
    unsupported,
)

NAME = "compressed-tensors"
# These hold each integer in a byte of its own, however few bits it has.
UNPACKED_FORMATS = ("int-quantized", "naive-quantized")
FORMATS = (
    "pack-quantized",
    *UNPACKED_FORMATS,
    "float-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)
# The library keeps scales in the model's dtype.
SCALE_TYPES = {"float32": FLOAT32_SCALES, "float16": FLOAT16_SCALES}
REGEX = "re:"


class Weights(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[int] | str | None = None
    actorder: str | bool | None = None
    scale_dtype: str | None = None


class Group(Struct):
    targets: list[str]
    weights: Weights | None = None
    format: str | None = None


class Config(Struct):
    config_groups: dict[str, Group] = field(default_factory=dict)
    format: str | None = None
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def rules(given: dict[str, Any], model_dtype: str | None) -> list[Rule]:
    """Read the config. As in the library, a name outranks a pattern, and a pattern a class."""
    config = parse(given, Config)
    if (sparsity := (config.sparsity_config or {}).get("format", "dense")) != "dense":
        raise unsupported(NAME, "the sparsity_config format", sparsity, "dense")
    if transforms := (config.transform_config or {}).get("config_groups"):
        raise unsupported(NAME, "a transform_config of", list(transforms), "no transforms")
    ignored = _modules(config.ignore or [])
    by_name, by_pattern, by_class = [], [], []
    for group in config.config_groups.values():
        if not group.weights:  # It quantises only activations.
            continue
        scheme = _scheme(group.weights, group.format or config.format, model_dtype)
        for target in group.targets:
            if target == "Embedding" or "embed_tokens" in target:
                raise unsupported(NAME, "the target", target, "linear layers")
        targets = _modules(group.targets)
        by_name.append(Rule(scheme, Modules(names=targets.names), ignored))
        by_pattern.append(Rule(scheme, Modules(patterns=targets.patterns), ignored))
        if "Linear" in group.targets:
            by_class.append(Rule(scheme, LINEAR_LAYERS, ignored))
    return by_name + by_pattern + by_class


def _modules(targets: list[str]) -> Modules:
    patterns = (each.removeprefix(REGEX) for each in targets if each.startswith(REGEX))
    return Modules.matching(*patterns, names=(t for t in targets if not t.startswith(REGEX)))


def _scheme(weights: Weights, stored_format: str | None, model_dtype: str | None) -> Scheme:
    check_among(NAME, "format", stored_format, FORMATS)
    check_among(NAME, "type", weights.type.lower(), ("int", "float"))
    check_bits(NAME, "num_bits", weights.num_bits)
    if weights.actorder in (True, "group", "dynamic"):
        raise unsupported(NAME, "actorder", weights.actorder, "weight or static, with no g_idx")
    block = _block(weights)
    if weights.type.lower() == "int":
        bits = 8 if stored_format in UNPACKED_FORMATS else weights.num_bits
        dtype = str(weights.scale_dtype or model_dtype).removeprefix("torch.")
        scales = SCALE_TYPES.get(dtype, BFLOAT16_SCALES)
        return integer_scheme(bits, block, scales, zero_points=not weights.symmetric)
    if not weights.symmetric:
        raise unsupported(NAME, "float weights and symmetric", False, "zero points for integers")
    if weights.num_bits == 8:
        return fp8_scheme(block)
    by_group_size = {scheme.format.group_size: scheme for scheme in (NVFP4_SCHEME, MXFP4_SCHEME)}
    check_among(NAME, "4-bit floats and group_size", weights.group_size, by_group_size)
    return by_group_size[weights.group_size or 0]


def _block(weights: Weights) -> Shape:
    match weights.strategy or ("group" if weights.group_size else "tensor"):
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_CHANNEL
        case "group" | "tensor_group":
            return checked_block(NAME, "group_size", weights.group_size)
        case "block":
            structure: object = weights.block_structure
            if isinstance(structure, str) and structure.replace("x", "").isdecimal():
                structure = [int(side or 0) for side in structure.split("x")]
            return checked_block(NAME, "block_structure", structure)
    raise unsupported(
        NAME, "strategy", weights.strategy, "tensor, channel, group, tensor_group, block"
    )
