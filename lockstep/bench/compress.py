"""Has the compressed-tensors library quantise a checkpoint, by rounding to the nearest value."""

import re
import shutil
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from lockstep.model.loading.checkpoint import SINGLE_FILE

Tensors = dict[str, Tensor]

# Granite stacks a layer's experts, and the library quantises only linear layers.
STACKED_EXPERTS = re.compile(r"(.*\.block_sparse_moe)\.(input|output)_linear\.weight")
PROJECTIONS = {"input": ("gate_proj", "up_proj"), "output": ("down_proj",)}
# These have a matrix, but are not linear layers.
NOT_LINEAR = re.compile(r".*(embed|\.gate\.|\.router\.)")


@torch.no_grad()
def compress(source: Path, packed: Path, expanded: Path | None, recipe: dict[str, Any]) -> None:
    """Write the checkpoint quantised to `packed`, and its values as floats to any `expanded`.

    `recipe` has the library's `config_groups`, and may have its `ignore` and `format`.
    """
    tensors = _read_tensors(source)
    model = _linear_layers(tensors)
    config = QuantizationConfig(**{key: recipe[key] for key in recipe if key != "format"})
    apply_quantization_config(model, config, show_progress=False)
    layers = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for layer in layers.values():
        _set_scales(layer)
    compressor = ModelCompressor.from_pretrained_model(model, recipe.get("format"))
    compressor.compress_model(model)

    others = {k: v for k, v in tensors.items() if k.removesuffix(".weight") not in layers}
    _write(source, packed, others | model.state_dict())
    compressor.update_config(packed)
    if expanded is None:
        return
    for name, layer in layers.items():
        tensors[f"{name}.weight"] = _dequantized(layer).to(tensors[f"{name}.weight"].dtype)
    _write(source, expanded, tensors)


def _read_tensors(folder: Path) -> Tensors:
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(path).items():
            if not (stacked := STACKED_EXPERTS.fullmatch(name)):
                tensors[name] = tensor
                continue
            parts = PROJECTIONS[stacked[2]]
            for expert, weight in enumerate(tensor):
                for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
                    tensors[f"{stacked[1]}.experts.{expert}.{part}.weight"] = rows.clone()
    return tensors


def _linear_layers(tensors: Tensors) -> nn.Module:
    """Make a tree of modules that has the checkpoint's linear layers, under their own names."""
    model = nn.Module()
    for name, weight in tensors.items():
        if weight.dim() != 2 or not name.endswith(".weight") or NOT_LINEAR.match(name):
            continue
        *path, leaf, _ = name.split(".")
        parent = model
        for child in path:
            if not hasattr(parent, child):
                parent.add_module(child, nn.Module())
            parent = getattr(parent, child)
        layer = nn.Linear(1, 1, bias=False, device="meta")
        layer.out_features, layer.in_features = weight.shape
        layer.weight = nn.Parameter(weight, requires_grad=False)
        parent.add_module(leaf, layer)
    return model


def _set_scales(layer: Any) -> None:
    """Set the scales from each block's least and greatest weight, and any others to 1."""
    arguments, weight = layer.quantization_scheme.weights, layer.weight
    for name, parameter in layer.named_parameters():
        if not name.startswith("weight"):
            parameter.fill_("scale" in name)
    rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    if arguments.strategy == "tensor":
        rows = len(weight)
    columns = weight.shape[1] if columns < 0 else columns
    padded = nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    least, greatest = blocks.amin((1, 3)), blocks.amax((1, 3))
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zero_points = calculate_qparams(least, greatest, arguments, global_scale)
    layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.copy_(zero_points.view_as(layer.weight_zero_point))


def _dequantized(layer: Any) -> Tensor:
    """Return a compressed layer's weight as the library decodes it, in float32."""
    scheme, state = layer.quantization_scheme, layer.state_dict()
    if state["weight_scale"].itemsize > 1:
        state["weight_scale"] = state["weight_scale"].float()
    decoded = BaseCompressor.get_value_from_registry(scheme.format).decompress(state, scheme)
    weight: Tensor = decoded["weight"]
    if "weight_global_scale" in state:  # `decompress` has rounded NVFP4 to bfloat16.
        values = unpack_fp4_from_uint8(state["weight_packed"], *weight.shape, torch.float32)
        scales, global_scale = state["weight_scale"].float(), state["weight_global_scale"]
        weight = dequantize(values, scales, args=scheme.weights, global_scale=global_scale)
    return weight.float()


def _write(source: Path, folder: Path, tensors: Tensors) -> None:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(
        {k: v.contiguous() for k, v in tensors.items()}, folder / SINGLE_FILE, {"format": "pt"}
    )
