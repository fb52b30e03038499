"""Weights of random bytes, in formats that between them use every part of the decoders."""

import zlib
from dataclasses import replace

import torch

from lockstep.model.quantization.encodings import (
    E2M1_VALUES,
    E4M3_SCALES,
    E4M3_VALUES,
    E8M0_SCALES,
    FLOAT16_SCALES,
    FLOAT32_SCALES,
    INT4_VALUES,
)
from lockstep.model.quantization.formats import FP4, FP8, INT4, INT8, NVFP4, WHOLE_ROW, HostWeight

FORMATS = {
    "FP8": FP8,
    "FP8 by row": replace(FP8, group_size=WHOLE_ROW, transposable=False),
    "MXFP4": FP4,
    "NVFP4": NVFP4,
    "int4": INT4.with_group_size(32),
    "int4, zero points": replace(INT4, scales=FLOAT16_SCALES, zero_points=True),
    "int4 by row": replace(INT4, scales=FLOAT32_SCALES, group_size=WHOLE_ROW, zero_points=True),
    "int8": INT8,
    "int8, zero points": replace(INT8, scales=INT4.scales, group_size=64, zero_points=True),
}
# About the standard deviation of random bytes as each type of values. That of int8 is 74.
VALUE_SIZES = {E4M3_VALUES: 100, E2M1_VALUES: 3, INT4_VALUES: 5}


def random_weight(out_features, in_features, weight_format, size=0.1):
    """Return a weight whose values are of about that `size`, which also seeds them."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(size).encode()))
    groups = weight_format.num_groups(in_features)

    def integers(columns, low, high):
        return torch.randint(low, high, (out_features, columns), generator=generator)

    values = integers(weight_format.value_bytes(in_features), 0, 256).byte()
    if weight_format.values is E4M3_VALUES:
        values[values & 0x7F == 0x7F] = 0  # These two codes are NaN.
    unit = size / VALUE_SIZES.get(weight_format.values, 74)
    scales, more = unit * integers(groups, 500, 2000) / 1000, {}
    if weight_format.scales is E8M0_SCALES:
        scales = scales.log2().round() + 127
    elif weight_format.scales is E4M3_SCALES:
        scales, more["global_scale"] = integers(groups, 0, 0x7F), scales[:, :1] / 100
    if weight_format.zero_points:
        half = 1 << weight_format.values.bits - 1
        more["zero_points"] = integers(groups, -half, half)
    return HostWeight.quantized(values, scales, weight_format, **more)
