"""Writes a checkpoint of random weights, with the tensors that a family's builder asks for."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from lockstep.collectives.group import Group
from lockstep.model.config import ModelConfig
from lockstep.model.drafters.dflash import read_draft_model
from lockstep.model.families import FAMILIES
from lockstep.model.loading.build import BuildOptions
from lockstep.model.loading.checkpoint import INDEX_FILE
from lockstep.model.loading.config import read_config
from lockstep.model.loading.loader import Loader
from lockstep.model.loading.meta import MetaCheckpoint, SizeCounter
from lockstep.model.quantization.formats import FP4
from lockstep.model.quantization.schemes import DEFAULT_BLOCK

Shape = tuple[int, ...]

# The weights that the hub's FP8 checkpoints quantise.
QUANTIZED = re.compile(r"(proj(_qkvz?|_z|_with_mqa)?|attn\.w(q_.|kv|o_.)|wq_b|_linear)\.weight")
FILE_BYTES = 1 << 29
# This many random values repeat through every weight. It is a prime, so no two rows are equal.
NOISE_SIZE = 1_000_003


def write_random(
    folder: Path,
    fields: dict[str, Any],
    fp8: bool,
    with_mtp: bool = False,
    markers: tuple[str, ...] = (),
) -> None:
    """Write a model whose config.json has these fields, with weights and a tokenizer.

    With `fp8`, the weights are quantised as in the family's published FP8 checkpoints. `markers`
    are texts that the tokenizer keeps whole.
    """
    stored = fields | {"dtype": "bfloat16", "eos_token_id": 0}
    if fp8:
        stored["quantization_config"] = {"quant_method": "fp8", "weight_block_size": DEFAULT_BLOCK}
    stored = {key: value for key, value in stored.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(stored))
    config = read_config(folder, 1)
    shapes, _ = _tensor_shapes(config, BuildOptions("mtp" if with_mtp else "off"))
    _write_tensors(folder, shapes, config, fp8)
    _write_tokenizer(folder, config.vocab_size, markers)


def write_random_draft(folder: Path, target_folder: Path, layers: int) -> None:
    """Write a DFlash model with the target's attention sizes, which reads `layers` layers of it."""
    target = read_config(target_folder, 1)
    target_layers = [n * (target.num_hidden_layers - 1) // layers for n in range(layers)]
    fields = {
        "model_type": "qwen3",
        "hidden_size": target.hidden_size,
        "num_attention_heads": target.num_attention_heads,
        "num_key_value_heads": target.num_key_value_heads,
        "head_dim": target.head_dim,
        "num_hidden_layers": layers,
        "intermediate_size": 3 * target.hidden_size,
        "block_size": 16,
        "dflash_config": {"target_layer_ids": target_layers, "mask_token_id": 1},
    }
    (folder / "config.json").write_text(json.dumps(fields))
    draft = read_draft_model(folder, target, gamma=None)
    _, shapes = _tensor_shapes(target, BuildOptions("dflash", draft))
    _write_tensors(folder, shapes, target, fp8=False)


def _tensor_shapes(
    config: ModelConfig, build_options: BuildOptions
) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """Return the tensors that the model asks for, and those that its draft model asks for."""
    model, draft = MetaCheckpoint(None, _is_stored), MetaCheckpoint(None, _is_stored)
    ops = SizeCounter(torch.bfloat16, panel=1, read_every_expert=True)
    build_options.build(Loader(model, config, ops, Group()), lambda folder: draft)
    return model.requested, draft.requested


def _is_stored(name: str) -> bool:
    """Choose among the optional tensors: Granite's stacked experts and GLM's MTP are written."""
    return name.endswith(("block_sparse_moe.experts.gate_up_proj", "eh_proj.weight"))


def _write_tensors(folder: Path, shapes: dict[str, Shape], config: ModelConfig, fp8: bool) -> None:
    torch.manual_seed(0)
    noise = torch.randn(NOISE_SIZE)
    weight_map: dict[str, str] = {}
    tensors: dict[str, Tensor] = {}
    for count, (name, shape) in enumerate(shapes.items(), 1):
        if name.endswith("tid2eid"):  # Hash routing needs different experts for each token.
            tensors[name] = torch.rand(shape[0], config.num_experts).topk(shape[1]).indices
        elif len(shape) == 1:
            tensors[name] = torch.full(shape, 1.0 if "norm" in name else 0.0)
        elif fp8 and QUANTIZED.search(name):
            fp4 = FAMILIES[config.model_type].fp4_experts and ".experts." in name
            make = _fp4_tensors if fp4 else _fp8_tensors
            tensors |= make(name.removesuffix(".weight"), shape, noise)
        else:
            tensors[name] = _tiled((noise * _std(name, shape)).bfloat16(), shape)
        if count == len(shapes) or sum(t.nbytes for t in tensors.values()) > FILE_BYTES:
            file = f"model-{count}.safetensors"
            save_file(tensors, folder / file, {"format": "pt"})
            weight_map |= dict.fromkeys(tensors, file)
            tensors = {}
    (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _std(name: str, shape: Shape) -> float:
    # Small outputs keep rows distinct through the layers, so that they spread over the experts.
    return 1.0 if "embed_tokens" in name else 0.3 / math.sqrt(shape[-1])


def _tiled(values: Tensor, shape: Shape) -> Tensor:
    """Fill a tensor by repeating `values` from a random start, which is faster than drawing it."""
    count, start = math.prod(shape), int(torch.randint(NOISE_SIZE, ()))
    tiled = values.roll(start).repeat(-(-count // NOISE_SIZE))[:count]
    # A view of a small tensor would keep all the noise alive.
    return (tiled.clone() if count < NOISE_SIZE else tiled).view(shape)


def _fp8_tensors(prefix: str, shape: Shape, noise: Tensor) -> dict[str, Tensor]:
    values = _tiled((64 * noise).to(torch.float8_e4m3fn).view(torch.uint8), shape)
    blocks = [-(-size // block) for size, block in zip(shape, DEFAULT_BLOCK, strict=True)]
    return {
        f"{prefix}.weight": values.view(torch.float8_e4m3fn),
        f"{prefix}.weight_scale_inv": torch.full(blocks, _std(prefix, shape) / 64),
    }


def _fp4_tensors(prefix: str, shape: Shape, noise: Tensor) -> dict[str, Tensor]:
    out_features, in_features = shape
    random_bytes = noise.view(torch.int8)[1::4]
    values = _tiled(random_bytes, (out_features, FP4.value_bytes(in_features)))
    exponent = 127 + round(math.log2(_std(prefix, shape) / 3))
    scales = torch.full((out_features, in_features // FP4.group_size), exponent, dtype=torch.uint8)
    return {f"{prefix}.weight": values, f"{prefix}.scale": scales.view(torch.float8_e8m0fnu)}


def _write_tokenizer(folder: Path, vocab_size: int, markers: tuple[str, ...]) -> None:
    pieces = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *markers]
    pieces += (f"w{index}" for index in range(len(pieces), vocab_size))
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_tokens(list(markers))
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token=pieces[0]).save_pretrained(folder)
