"""The configs of AWQ and GPTQ, whose tensors have the same names and different layouts."""

from typing import Any

from msgspec import Struct

from lockstep.model.quantization.encodings import FLOAT16_SCALES
from lockstep.model.quantization.schemes import (
    LINEAR_LAYERS,
    Modules,
    QuantizationConfig,
    Rule,
    Scheme,
    check_among,
    check_bits,
    checked_block,
    integer_scheme,
    parse,
    unsupported,
)

# Both libraries leave out the LM head, and the gate of a shared expert, which has one output.
LEFT_IN_FLOATS = ["lm_head", "shared_expert_gate"]
# These prefixes of a key in GPTQModel's `dynamic` table quantise its modules, or leave them out.
INCLUDE, EXCLUDE = "+:", "-:"


class AwqConfig(Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str | None = None
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None


class GptqConfig(Struct):
    bits: int = 4
    group_size: int = 128
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    lm_head: bool = False
    dynamic: dict[str, dict[str, Any]] | None = None
    modules_in_block_to_quantize: list[list[str]] | None = None
    modules_to_not_convert: list[str] | None = None


def read_awq(given: dict[str, Any]) -> QuantizationConfig:
    config = parse(given, AwqConfig)
    check_among("AWQ", "bits", config.bits, [4])
    check_among("AWQ", "version", (config.version or config.format or "gemm").lower(), ["gemm"])
    check_among("AWQ", "zero_point", config.zero_point, [True])
    if config.backend == "llm-awq":
        raise unsupported("AWQ", "backend", config.backend, "AutoAWQ's layout")
    ignored = Modules.containing(LEFT_IN_FLOATS + (config.modules_to_not_convert or []))
    scheme = _scheme("AWQ", config.bits, config.group_size)
    return QuantizationConfig((Rule(scheme, LINEAR_LAYERS, ignored),), "awq")


def read_gptq(given: dict[str, Any]) -> QuantizationConfig:
    config = parse(given, GptqConfig)
    layout = "marlin" if config.is_marlin_format else config.checkpoint_format or config.format
    check_among("GPTQ", "checkpoint_format", layout, ("gptq", "gptq_v2", None))
    check_among("GPTQ", "pack_dtype", config.pack_dtype, ["int32"])
    rules = []
    for key, changes in (config.dynamic or {}).items():
        modules = Modules.matching(key.removeprefix(INCLUDE).removeprefix(EXCLUDE))
        changed = None if key.startswith(EXCLUDE) else parse(given | changes, GptqConfig)
        rules.append(Rule(_gptq_scheme(changed) if changed else None, modules))
    scheme, targets = _gptq_scheme(config), LINEAR_LAYERS
    if config.lm_head:
        rules.append(Rule(scheme, Modules.containing(["lm_head"])))
    if listed := config.modules_in_block_to_quantize:
        targets = Modules.containing(name for names in listed for name in names)
    ignored = Modules.containing(LEFT_IN_FLOATS + (config.modules_to_not_convert or []))
    return QuantizationConfig((*rules, Rule(scheme, targets, ignored)), layout or "gptq")


def _gptq_scheme(config: GptqConfig) -> Scheme:
    check_bits("GPTQ", "bits", config.bits)
    # With static groups, or only one, the inputs stay in order whichever was quantised first.
    if config.desc_act and not config.static_groups and config.group_size != -1:
        raise unsupported("GPTQ", "desc_act", True, "a g_idx that does not reorder the inputs")
    return _scheme("GPTQ", config.bits, config.group_size)


def _scheme(container: str, bits: int, group_size: int) -> Scheme:
    block = checked_block(container, "group_size", group_size)
    return integer_scheme(bits, block, FLOAT16_SCALES, zero_points=True)
