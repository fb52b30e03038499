"""Reads weights as checkpoints store them."""

import re
from collections.abc import Callable

from lockstep.model.loading.checkpoint import Checkpoint
from lockstep.model.quantization.float_readers import read_fp4, read_fp8, read_mxfp4_blocks
from lockstep.model.quantization.formats import FLOATS, HostWeight
from lockstep.model.quantization.integer_readers import read_compressed_integers, read_qweight
from lockstep.model.quantization.schemes import PER_TENSOR, QuantizationConfig, Shape
from lockstep.model.quantization.stored import StoredWeight

# Each reader returns None for a weight that is not in its format. In a dry run it still asks for
# every tensor, which checks their shapes and types, and then returns a placeholder.
Reader = Callable[[StoredWeight, QuantizationConfig], HostWeight | None]
READERS: tuple[Reader, ...] = (
    read_fp8,
    read_fp4,
    read_mxfp4_blocks,
    read_compressed_integers,
    read_qweight,
)
# The names that a linear layer's values may have. Only the first can be unquantised.
VALUE_KEYS = ("weight", "weight_packed", "qweight")
# What containers store and a model may not need: activations are not quantised by a checkpoint's
# scales, only an FP8 KV cache reads its own, and config.json gives each weight's shape.
IGNORED_TENSOR = re.compile(
    r".*[._](input|output|activation|q|k|v|kv|prob)_(scale|global_scale|zero_point|scale_ub)$"
    r"|.*_proj\.[kv]_bias$|.*\.weight_shape$"
)


def has_weight(checkpoint: Checkpoint, prefix: str) -> bool:
    """Return whether the checkpoint has that linear layer, in any format."""
    return any(f"{prefix}.{key}" in checkpoint for key in VALUE_KEYS)


def read_weight(
    checkpoint: Checkpoint,
    prefix: str,
    shape: Shape,
    config: QuantizationConfig,
    rows: range | None = None,
) -> HostWeight:
    """Read a linear layer's weight, or some rows of it.

    Its tensors, not config.json, decide which format it has.
    """
    return _read(StoredWeight(checkpoint, prefix, shape, rows or range(shape[0])), config)


def read_stacked_weight(
    checkpoint: Checkpoint,
    name: str,
    shape: tuple[int, int, int],
    expert: int,
    config: QuantizationConfig,
    inputs_first: bool = False,
) -> HostWeight:
    """Read one expert's weight from a tensor that holds those of all a layer's experts.

    `shape` is [experts, out features, in features]. With `inputs_first`, a checkpoint that is not
    in gpt-oss's MXFP4 has the last two swapped, and must not be quantised.
    """
    experts, out_features, in_features = shape
    stored = StoredWeight(checkpoint, name, shape[1:], range(out_features), (expert, experts))
    if not inputs_first:
        return _read(stored, config)
    if (weight := read_mxfp4_blocks(stored, config)) is not None:
        return weight
    return HostWeight.plain(stored.read("weight", (in_features, out_features), FLOATS).T)


def read_cache_scale(checkpoint: Checkpoint, attention: str, part: str) -> float:
    """Return a layer's scale for the FP8 cache of its `part`, "k" or "v". It is 1 if there is none.

    ModelOpt stores it with the projection, and compressed-tensors with the attention.
    """
    key = f"{part}_scale"
    for prefix in (f"{attention}.{part}_proj", attention):
        stored = StoredWeight(checkpoint, prefix, (1, 1), range(1))
        if key in stored and (stored.has_shape(key, ()) or stored.has_shape(key, (1,))):
            scale = float(stored.read_blocks(key, PER_TENSOR, FLOATS))
            if checkpoint.has_values and scale <= 0:
                raise checkpoint.damaged(stored.name(key), f"the scale {scale:g}")
            return scale
    return 1.0


def _read(stored: StoredWeight, config: QuantizationConfig) -> HostWeight:
    if stored.dtype_of("weight") not in FLOATS:
        for reader in READERS:
            if (weight := reader(stored, config)) is not None:
                return weight
    return HostWeight.plain(stored.read_rows("weight", stored.shape[1:], FLOATS))
