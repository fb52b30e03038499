"""Writes a checkpoint of random weights, with the tensors that a family asks for."""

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

from collectives.group import Group
from model.drafters.dflash import read_draft_model
from model.families import FAMILIES
from model.loading.build import BuildOptions
from model.loading.checkpoint import INDEX
from model.loading.config import read_config
from model.loading.loader import FP8_BLOCK, Loader
from model.loading.meta import MetaCheckpoint, SizeCounter

# The matrices that the hub's FP8 checkpoints quantise.
QUANTISED = re.compile(r"(proj(_qkvz?|_z|_with_mqa)?|attn\.w(q_.|kv|o_.)|wq_b|_linear)\.weight")
SHARD_BYTES = 1 << 29
NOISE = 1_000_003  # Values that repeat through every matrix. A prime, so that no two rows agree.


def write_random(folder: Path, fields: dict[str, Any], fp8: bool, with_mtp: bool = False) -> None:
    """With `fp8`, DeepSeek-V4's routed experts are FP4."""
    quantisation = {"quant_method": "fp8", "weight_block_size": FP8_BLOCK} if fp8 else None
    stored = fields | {"dtype": "bfloat16", "quantization_config": quantisation, "eos_token_id": 0}
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in stored.items() if v is not None})
    )
    config = read_config(folder, 1)
    outline = MetaCheckpoint(None, _is_stored)
    _build(BuildOptions("mtp" if with_mtp else "off"), config, outline, outline)
    _write_tensors(folder, outline, config, fp8)
    _write_tokenizer(folder, config.vocab_size)


def write_random_draft(folder: Path, target_folder: Path, layers: int) -> None:
    """A DFlash model with the target's attention, which reads as many layers as it has."""
    target = read_config(target_folder, 1)
    shared = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    taps = [n * (target.num_hidden_layers - 1) // layers for n in range(layers)]
    fields = {key: getattr(target, key) for key in shared} | {
        "model_type": "qwen3",
        "num_hidden_layers": layers,
        "intermediate_size": 3 * target.hidden_size,
        "block_size": 16,
        "dflash_config": {"target_layer_ids": taps, "mask_token_id": 1},
    }
    (folder / "config.json").write_text(json.dumps(fields))
    outline, draft = MetaCheckpoint(None, _is_stored), read_draft_model(folder, target, None)
    _build(BuildOptions("dflash", draft), target, MetaCheckpoint(None, _is_stored), outline)
    _write_tensors(folder, outline, target, fp8=False)


def _build(
    build_options: BuildOptions, config: Any, outline: MetaCheckpoint, draft_outline: MetaCheckpoint
) -> None:
    ops = SizeCounter(torch.bfloat16, 1, thorough=True)
    build_options.build(Loader(outline, config, ops, Group()), lambda folder: draft_outline)


def _write_tensors(folder: Path, outline: MetaCheckpoint, config: Any, fp8: bool) -> None:
    torch.manual_seed(0)
    noise, experts = torch.randn(NOISE), getattr(config, FAMILIES[config.model_type].experts_key)
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    for count, (name, shape) in enumerate(outline.asked.items(), 1):
        if name.endswith("tid2eid"):
            shard[name] = torch.rand(shape[0], experts).topk(shape[1]).indices
        elif len(shape) == 1:
            shard[name] = torch.full(shape, float("norm" in name))
        elif fp8 and QUANTISED.search(name):
            fp4 = config.model_type == "deepseek_v4" and ".experts." in name
            shard |= _quantised(name.removesuffix(".weight"), shape, noise, fp4)
        else:
            shard[name] = _repeated((noise * _spread(name, shape)).bfloat16(), shape)
        if count == len(outline.asked) or sum(t.nbytes for t in shard.values()) > SHARD_BYTES:
            save_file(shard, folder / f"model-{count}.safetensors", {"format": "pt"})
            files |= dict.fromkeys(shard, f"model-{count}.safetensors")
            shard = {}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _is_stored(name: str) -> bool:
    """Of the tensors that a checkpoint may or may not have: Granite's fused ones, and a head's."""
    return name.endswith(("block_sparse_moe.experts.gate_up_proj", "eh_proj.weight"))


def _spread(name: str, shape: tuple[int, ...]) -> float:
    """Small outputs keep rows distinct through the layers, so that they spread over the experts."""
    return 1.0 if "embed_tokens" in name else 0.3 / math.sqrt(shape[-1])


def _repeated(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    count, start = math.prod(shape), int(torch.randint(NOISE, ()))
    return values.roll(start).repeat(-(-count // NOISE))[:count].view(shape)


def _quantised(prefix: str, shape: tuple[int, ...], noise: Tensor, fp4: bool) -> dict[str, Tensor]:
    (outputs, inputs), spread = shape, _spread(prefix, shape)
    if fp4:
        codes = _repeated(noise.view(torch.int8)[1::4], (outputs, inputs // 2))
        exponent = 127 + round(math.log2(spread / 3))
        scales = torch.full((outputs, inputs // 32), exponent, dtype=torch.uint8)
        return {f"{prefix}.weight": codes, f"{prefix}.scale": scales.view(torch.float8_e8m0fnu)}
    codes = _repeated((64 * noise).to(torch.float8_e4m3fn).view(torch.uint8), shape)
    grid = [-(-size // block) for size, block in zip(shape, FP8_BLOCK, strict=True)]
    return {
        f"{prefix}.weight": codes.view(torch.float8_e4m3fn),
        f"{prefix}.weight_scale_inv": torch.full(grid, spread / 64),
    }


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    pieces = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += (f"w{index}" for index in range(len(pieces), vocab_size))
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token=pieces[0]).save_pretrained(folder)
