"""Reads weights whose values are integers, as compressed-tensors, AWQ and GPTQ store them.

All three pack unsigned integers into int32 words, from the low bits up. In memory both the values
and the zero points are signed, which leaves their difference as it was.
"""

import torch
from torch import Tensor

from lockstep.model.errors import ModelError
from lockstep.model.quantization.encodings import (
    BFLOAT16_SCALES,
    FLOAT16_SCALES,
    FLOAT32_SCALES,
    join_nibbles,
    split_nibbles,
)
from lockstep.model.quantization.formats import FLOATS, INT4, INT8, HostWeight
from lockstep.model.quantization.schemes import QuantizationConfig, Scheme, Shape, integer_scheme
from lockstep.model.quantization.stored import StoredWeight

WORDS = ("I32",)
WORD_BITS = 32
SCALE_TYPES = {"BF16": BFLOAT16_SCALES, "F16": FLOAT16_SCALES}  # Any other is kept as float32.
# By the bits of an integer: the highest bit of each that is in a byte. Flipping it subtracts half
# the range, in two's complement.
SIGN_BITS = {4: 0x88, 8: 0x80}
# By the bits of an integer: a word in which each is 1.
ONES = {4: 0x11111111, 8: 0x01010101}
# AWQ packs eight outputs into a word. These are the places in it of the outputs in turn.
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
AWQ_CHUNK_ROWS = 256  # It is unpacked in parts, so that its bytes take little memory.


def read_compressed_integers(stored: StoredWeight, config: QuantizationConfig) -> HostWeight | None:
    """Read the `pack-quantized` and `int-quantized` formats of compressed-tensors."""
    packed = stored.dtype_of("weight_packed") in WORDS
    if not (packed or (stored.dtype_of("weight") == "I8" and "weight_scale" in stored)):
        return None
    out_features, in_features = stored.shape
    bits = 8
    if packed:
        if not stored.has_shape("weight_packed", (out_features, _words(in_features, 8))):
            bits = 4
        values = stored.read_rows("weight_packed", (_words(in_features, bits),), WORDS)
    else:
        values = stored.read_rows("weight", (in_features,), INT8.stored_values)
    block = stored.find_block("weight_scale", config.blocks(INT4, INT8))
    scheme = _scheme(stored, bits, block, "weight_scale", "weight_zero_point" in stored)
    scales = stored.read_blocks("weight_scale", block, FLOATS)
    zero_points = _compressed_zero_points(stored, scheme) if scheme.format.zero_points else None
    _check_input_order(stored, "weight_g_idx", block)
    if not stored.checkpoint.has_values:
        return HostWeight.placeholder(len(stored.rows), in_features, scheme.format)
    if packed:
        values = _bytes(values)[:, : scheme.format.value_bytes(in_features)] ^ SIGN_BITS[bits]
    return _weight(stored, scheme, values, "weight_scale", scales, zero_points)


def read_qweight(stored: StoredWeight, config: QuantizationConfig) -> HostWeight | None:
    """Read AWQ or GPTQ. In both, a tensor's last dimension is the output features."""
    if stored.dtype_of("qweight") is None:
        return None
    if not (layout := config.qweight_layout):
        raise ModelError(
            f"{stored.name('qweight')} is packed by AWQ or GPTQ, but config.json has no "
            "quantization_config that says which."
        )
    (out_features, in_features), rows = stored.shape, slice(stored.rows.start, stored.rows.stop)
    if layout == "awq":
        bits, shape = 4, (in_features, _words(out_features, 4))
    else:
        bits = 8 if stored.has_shape("qweight", (_words(in_features, 8), out_features)) else 4
        shape = (_words(in_features, bits), out_features)
    blocks = config.blocks(INT4, INT8)
    block = next((b for b in blocks if stored.has_shape("scales", stored.grid(b)[::-1])), blocks[0])
    scheme, groups = _scheme(stored, bits, block, "scales", True), stored.grid(block)[1]
    words = stored.read("qweight", shape, WORDS)
    scales = stored.read("scales", (groups, out_features), FLOATS)
    zero_words = stored.read("qzeros", (groups, _words(out_features, bits)), WORDS)
    _check_input_order(stored, "g_idx", block)
    if not stored.checkpoint.has_values:
        return HostWeight.placeholder(len(stored.rows), in_features, scheme.format)

    if layout == "gptq":  # The first format subtracts 1 from each zero point, a word at a time.
        zero_words = zero_words + ONES[bits]
    zero_points = _signed(zero_words, bits)
    if layout == "awq":
        outputs = torch.arange(rows.start, rows.stop)
        places = outputs - outputs % 8 + torch.tensor(AWQ_PLACES)[outputs % 8]
        values = torch.cat([_awq_values(words, some) for some in places.split(AWQ_CHUNK_ROWS)])
        zero_points = zero_points[:, places]
    else:
        values = _bytes(words[:, rows].T)[:, : scheme.format.value_bytes(in_features)]
        zero_points = zero_points[:, rows]
    values = values ^ SIGN_BITS[bits]
    return _weight(stored, scheme, values, "scales", scales[:, rows].T, zero_points.T)


def _awq_values(words: Tensor, places: Tensor) -> Tensor:
    """Turn a row of nibbles for each input into a row for each output at one of `places`."""
    by_output = _bytes(words).T[places // 2]
    by_output >>= (places % 2 * 4).to(torch.uint8)[:, None]
    return join_nibbles(by_output)


def _compressed_zero_points(stored: StoredWeight, scheme: Scheme) -> Tensor:
    """Read zero points, which are bytes, or words that are packed along the output features."""
    key, bits = "weight_zero_point", scheme.format.values.bits
    if stored.dtype_of(key) not in WORDS:
        return stored.read_blocks(key, scheme.block, INT8.stored_values)
    words = stored.read(key, (_words(stored.shape[0], bits), stored.grid(scheme.block)[1]), WORDS)
    if not stored.checkpoint.has_values:
        return words
    return _signed(words.T, bits)[:, stored.rows.start : stored.rows.stop].T


def _scheme(
    stored: StoredWeight, bits: int, block: Shape, scale_key: str, zero_points: bool
) -> Scheme:
    scales = SCALE_TYPES.get(stored.dtype_of(scale_key) or "", FLOAT32_SCALES)
    scheme = integer_scheme(bits, block, scales, zero_points)
    if bits == 4:  # The CPU's decoder takes a word at a time.
        stored.check_inputs_divide(WORD_BITS // bits, scheme.format.name)
    return scheme


def _weight(
    stored: StoredWeight,
    scheme: Scheme,
    values: Tensor,
    scale_key: str,
    scales: Tensor,
    zero_points: Tensor | None,
) -> HostWeight:
    stored.check_scales(scale_key, scales, scheme.format.values.max_value)
    if zero_points is not None:
        zero_points = stored.by_group(zero_points, scheme)
    return HostWeight.quantized(values, stored.by_group(scales, scheme), scheme.format, zero_points)


def _check_input_order(stored: StoredWeight, key: str, block: Shape) -> None:
    """Refuse a table of each input's group, unless the groups are runs of inputs as usual."""
    if key not in stored:
        return
    in_features = stored.shape[1]
    groups = stored.read(key, (in_features,), ("I32", "I64"))
    in_order = torch.arange(in_features) // (block[1] or in_features)
    if stored.checkpoint.has_values and (groups != in_order).any():
        raise ModelError(
            f"{stored.name(key)} reorders the inputs, which is not supported. Use a checkpoint "
            "that was quantised without desc_act or actorder, or with static groups."
        )


def _words(count: int, bits: int) -> int:
    return -(-count * bits // WORD_BITS)


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)


def _signed(words: Tensor, bits: int) -> Tensor:
    """Unpack each row's unsigned integers, less half their range, as int8."""
    if bits == 4:
        return split_nibbles(_bytes(words)).view(torch.int8) - 8
    return (_bytes(words) ^ SIGN_BITS[bits]).view(torch.int8)
