"""Reads weights as checkpoints store them, and the part of config.json that describes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from model.errors import ConfigError
from model.loading.checkpoint import Checkpoint
from model.loading.finite import scale_fault
from model.quantization.formats import FP4, FP8, PLAIN, HostWeight, WeightFormat, decode_e8m0

FP8_GROUP_SIZES = (32, 64, 128)  # Those that the kernels can decode.

Shape = tuple[int, int]  # Out features and in features.


@dataclass(frozen=True)
class QuantizationConfig:
    """What the readers need of config.json's `quantization_config`."""

    block: Shape = (128, 128)  # The part of an FP8 weight that shares one scale.


def read_quantization_config(stored: Any) -> QuantizationConfig | None:
    """Check a `quantization_config`, and refuse one that no reader here can honour."""
    if not stored:
        return None
    given = stored if isinstance(stored, dict) else {"quant_method": stored}
    supported = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    defaults = supported | {"quant_method": None}
    for key, value in supported.items():
        if (found := given.get(key, defaults[key])) != value:
            raise ConfigError(
                f"has a quantization_config with {key} {found!r}. Only block FP8 (e4m3, "
                "with dynamic activations) and DeepSeek-V4's FP4 experts are supported."
            )
    match block := given.get("weight_block_size"):
        case None:
            return QuantizationConfig()
        case [int(rows), int(columns)] if rows > 0 and columns in FP8_GROUP_SIZES:
            return QuantizationConfig((rows, columns))
    raise ConfigError(f"has weight_block_size {block!r}, but a block must be 32, 64 or 128 wide.")


def read_weight(
    checkpoint: Checkpoint, prefix: str, shape: Shape, config: QuantizationConfig
) -> HostWeight:
    """Read a linear layer's weight. Its tensors, not config.json, decide which format it has."""
    for reader in READERS:
        if (weight := reader(checkpoint, prefix, shape, config)) is not None:
            return weight
    return HostWeight.plain(checkpoint.read(f"{prefix}.weight", shape, dtypes=PLAIN.stored_values))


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
    quantised has the last two swapped.
    """
    if inputs_first:
        experts, out_features, in_features = shape
        stored = checkpoint.read(name, (experts, in_features, out_features), expert)
        return HostWeight.plain(stored.T)
    return HostWeight.plain(checkpoint.read(name, shape, expert))


def _read_fp8(
    checkpoint: Checkpoint, prefix: str, shape: Shape, config: QuantizationConfig
) -> HostWeight | None:
    if checkpoint.dtype_of(f"{prefix}.weight") not in FP8.stored_values:
        return None
    block_rows, group_size = config.block
    fmt = FP8.with_group_size(group_size)
    values, scales = _read_values_and_scales(checkpoint, prefix, shape, fmt, block_rows)
    if not checkpoint.has_values:
        return HostWeight.placeholder(*shape, fmt)
    if scales.itemsize == 1:
        scales = decode_e8m0(scales)
    row_scales = scales.repeat_interleave(block_rows, 0)[: len(values)]
    return HostWeight.quantized(values, row_scales, fmt)


def _read_fp4(
    checkpoint: Checkpoint, prefix: str, shape: Shape, config: QuantizationConfig
) -> HostWeight | None:
    # The values are stored as plain bytes, so only the scales beside them mark them as FP4.
    if (
        checkpoint.dtype_of(f"{prefix}.weight") not in FP4.stored_values
        or _scale_name(checkpoint, prefix) not in checkpoint
        or shape[1] % FP4.group_size
    ):
        return None
    values, scales = _read_values_and_scales(checkpoint, prefix, shape, FP4, block_rows=1)
    if not checkpoint.has_values:
        return HostWeight.placeholder(*shape, FP4)
    return HostWeight.quantized(values, scales.view(FP4.scale_dtype), FP4)


# Each reader returns None for a weight that is not in its format. In a dry run it still asks for
# every tensor, which checks their shapes and types, and then returns a placeholder.
Reader = Callable[[Checkpoint, str, Shape, QuantizationConfig], HostWeight | None]
READERS: tuple[Reader, ...] = (_read_fp8, _read_fp4)


def _read_values_and_scales(
    checkpoint: Checkpoint, prefix: str, shape: Shape, fmt: WeightFormat, block_rows: int
) -> tuple[Tensor, Tensor]:
    """Read quantised values, and one scale for each `block_rows` outputs and group of inputs."""
    out_features, in_features = shape
    values_shape = (out_features, fmt.value_bytes(in_features))
    scales_shape = (-(-out_features // block_rows), -(-in_features // fmt.group_size))
    scale_name = _scale_name(checkpoint, prefix)
    values = checkpoint.read(f"{prefix}.weight", values_shape, dtypes=fmt.stored_values)
    scales = checkpoint.read(scale_name, scales_shape, dtypes=fmt.stored_scales)
    if checkpoint.has_values and (fault := scale_fault(scales, fmt.max_value)):
        raise checkpoint.damaged(scale_name, fault)
    return values, scales


def _scale_name(checkpoint: Checkpoint, prefix: str) -> str:
    return f"{prefix}.scale" if f"{prefix}.scale" in checkpoint else f"{prefix}.weight_scale_inv"
