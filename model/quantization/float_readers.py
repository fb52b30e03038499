"""Reads weights whose values are small floats: FP8, MXFP4 and NVFP4."""

import torch
from torch import Tensor

from lockstep.model.errors import ModelError
from lockstep.model.quantization.encodings import E4M3_VALUES, decode_e8m0
from lockstep.model.quantization.formats import E8M0, FLOATS, FP4, FP8, NVFP4, HostWeight
from lockstep.model.quantization.schemes import (
    ALL,
    DEFAULT_BLOCK,
    MXFP4_SCHEME,
    NVFP4_SCHEME,
    PER_TENSOR,
    QuantizationConfig,
    Shape,
    fp8_scheme,
)
from lockstep.model.quantization.stored import StoredWeight

# Whatever its name, a scale multiplies.
SCALE_KEYS = ("scale", "weight_scale_inv", "weight_scale")
MULTIPLYING_GLOBAL_SCALE = "weight_scale_2"  # ModelOpt's.
DIVIDING_GLOBAL_SCALE = "weight_global_scale"  # That of compressed-tensors.


def read_fp8(stored: StoredWeight, config: QuantizationConfig) -> HostWeight | None:
    if stored.dtype_of("weight") not in FP8.stored_values:
        return None
    key = _scale_key(stored) or "weight_scale_inv"
    scheme = fp8_scheme(stored.find_block(key, _fp8_blocks(key, config)))
    values = stored.read_rows("weight", stored.shape[1:], FP8.stored_values)
    scales = stored.read_blocks(key, scheme.block, E8M0 + FLOATS)
    _refuse_zero_points(stored, scheme.block)
    if not stored.checkpoint.has_values:
        return HostWeight.placeholder(len(stored.rows), stored.shape[1], scheme.format)
    stored.check_scales(key, scales, FP8.values.max_value)
    if scales.itemsize == 1:
        scales = decode_e8m0(scales)
    return HostWeight.quantized(values, stored.by_group(scales, scheme), scheme.format)


def read_fp4(stored: StoredWeight, config: QuantizationConfig) -> HostWeight | None:
    """Read MXFP4 or NVFP4. The values are plain bytes, so their scales tell what they are."""
    key = "weight" if "weight" in stored else "weight_packed"
    dtype, scale_key = stored.dtype_of(key), _scale_key(stored)
    if dtype not in FP4.stored_values or not scale_key:
        return None
    if scale_key == "weight_scale":
        if stored.dtype_of(scale_key) in E4M3_VALUES.stored:
            return _read_nvfp4(stored, key)
        if dtype == "I8" and stored.dtype_of(scale_key) in FLOATS:
            return None  # These are integers.
    stored.check_inputs_divide(FP4.group_size, FP4.name)
    values = stored.read_rows(key, (FP4.value_bytes(stored.shape[1]),), FP4.stored_values)
    return _mxfp4(stored, values, scale_key)


def read_mxfp4_blocks(stored: StoredWeight, config: QuantizationConfig) -> HostWeight | None:
    """Read MXFP4 as gpt-oss has it, with a dimension for the bytes of each group."""
    if stored.dtype_of("weight_blocks") is None:
        return None
    stored.check_inputs_divide(FP4.group_size, FP4.name)
    row_shape = (FP4.num_groups(stored.shape[1]), FP4.value_bytes(FP4.group_size))
    blocks = stored.read_rows("weight_blocks", row_shape, ("U8",))
    return _mxfp4(stored, blocks.flatten(1), "weight_scales")


def _mxfp4(stored: StoredWeight, values: Tensor, scale_key: str) -> HostWeight:
    scales = stored.read_blocks(scale_key, MXFP4_SCHEME.block, E8M0)
    _refuse_zero_points(stored, MXFP4_SCHEME.block)
    if not stored.checkpoint.has_values:
        return HostWeight.placeholder(len(stored.rows), stored.shape[1], FP4)
    stored.check_scales(scale_key, scales, FP4.values.max_value)
    return HostWeight.quantized(values, scales.view(torch.uint8), FP4)


def _read_nvfp4(stored: StoredWeight, key: str) -> HostWeight:
    stored.check_inputs_divide(NVFP4.group_size, NVFP4.name)
    values = stored.read_rows(key, (NVFP4.value_bytes(stored.shape[1]),), NVFP4.stored_values)
    scales = stored.read_blocks("weight_scale", NVFP4_SCHEME.block, E4M3_VALUES.stored)
    global_key = DIVIDING_GLOBAL_SCALE if key == "weight_packed" else MULTIPLYING_GLOBAL_SCALE
    global_scale = stored.read_blocks(global_key, PER_TENSOR, FLOATS).float()
    _refuse_zero_points(stored, NVFP4_SCHEME.block)
    if not stored.checkpoint.has_values:
        return HostWeight.placeholder(len(stored.rows), stored.shape[1], NVFP4)
    if global_key == DIVIDING_GLOBAL_SCALE:
        if not global_scale.all():
            raise stored.checkpoint.damaged(stored.name(global_key), "0, which it divides by")
        global_scale = 1 / global_scale
    stored.check_scales(global_key, global_scale, NVFP4.values.max_value * E4M3_VALUES.max_value)
    return HostWeight.quantized(values, scales.view(torch.uint8), NVFP4, global_scale=global_scale)


def _scale_key(stored: StoredWeight) -> str | None:
    return next((key for key in SCALE_KEYS if key in stored), None)


def _fp8_blocks(key: str, config: QuantizationConfig) -> list[Shape]:
    """Return the blocks to try. Scales with DeepSeek's names have its blocks, unless told."""
    declared = config.blocks(FP8)
    if key == "weight_scale":
        return declared
    return [block for block in declared if block[1] != ALL] or [DEFAULT_BLOCK]


def _refuse_zero_points(stored: StoredWeight, block: Shape) -> None:
    """Check the zero points that older releases of compressed-tensors saved with floats."""
    key = "weight_zero_point"
    if dtype := stored.dtype_of(key):
        zero_points = stored.read_blocks(key, block, (dtype,))
        if stored.checkpoint.has_values and zero_points.float().any():
            raise ModelError(f"{stored.name(key)} is not 0, but only integers have zero points.")
