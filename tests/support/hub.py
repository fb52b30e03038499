"""Tiny checkpoints, rewritten with the hub's names, config spellings and quantisation."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

# The weights to quantise. As on the hub, that leaves out routers, compressors, embeddings and the
# gates of recurrent layers.
QUANTISED = re.compile(
    r"(proj(_qkvz?|_z|_with_mqa)?|attn\.w(q_.|kv|o_.)|wq_b|\.w[123]|mlp\.\w+_linear)\.weight"
)


def tensors_of(folder):
    return {
        k: v.clone() for path in folder.glob("*.safetensors") for k, v in load_file(path).items()
    }


def rewritten(source, folder, tensors, change=dict):
    """Copy a checkpoint with these tensors, in two files, and with `change` made to its config."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    files = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file(
            {k: tensors[k] for k in files if files[k] == file}, folder / file, {"format": "pt"}
        )
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(change(config)))
    return folder


def to_fp8(weight, size, e8m0):
    """Quantise in square blocks. Return the values, their scales, and the dequantised weight."""
    grid = [-(-side // size) for side in weight.shape]
    scales = weight.abs().max() / 448 * (1 + 3 * torch.rand(grid))
    scales = scales.log2().ceil().exp2() if e8m0 else scales
    value_scales = scales.repeat_interleave(size, 0).repeat_interleave(size, 1)
    value_scales = value_scales[: weight.shape[0], : weight.shape[1]]
    values = (weight / value_scales).to(torch.float8_e4m3fn)
    return (
        values,
        scales.to(torch.float8_e8m0fnu) if e8m0 else scales,
        values.float() * value_scales,
    )


def random_fp4(weight):
    """Like `to_fp8`, but with random FP4 values in the shape of `weight`."""
    values = torch.randint(-128, 128, (weight.shape[0], weight.shape[1] // 2), dtype=torch.int8)
    scales = torch.randint(122, 125, (weight.shape[0], weight.shape[1] // 32), dtype=torch.uint8)
    dequantized = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
    return values, scales.view(torch.float8_e8m0fnu), dequantized


def hub_name(name, family):
    if family == "deepseek_v4":
        name = name.removeprefix("model.").replace("embed_tokens", "embed")
        return name.replace("hc_head.hc_", "hc_head_").replace(".attn.norm.", ".attn.kv_norm.")
    return re.sub(r"^model\.", "model.language_model.", name) if "qwen3_5" in family else name


def old_spellings(config):
    """Rewrite a config with the keys that older releases of transformers saved."""
    rope, config["torch_dtype"] = config.pop("rope_parameters"), config.pop("dtype")
    if config["model_type"] == "deepseek_v4":
        rope = rope["compress"]
        for key in ("layer_types", "mlp_layer_types", "compress_rates", "partial_rotary_factor"):
            del config[key]
        del rope["rope_theta"], rope["partial_rotary_factor"], rope["attention_factor"]
        config |= {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "expert_dtype": "fp4"}
    else:
        config |= {
            key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope
        }
    kind = rope.pop("rope_type")
    if config["model_type"] == "qwen3_next":
        config["full_attention_interval"] = len(config.pop("layer_types"))
    if config["model_type"] == "qwen3_moe":
        config["num_experts"] = config.pop("num_local_experts")
    return config | {"rope_scaling": None if kind == "default" else rope | {"type": kind}}


def quantised(source, folder, size):
    """Write a checkpoint quantised as on the hub, in blocks of `size`, and its dequantised twin."""
    torch.manual_seed(0)
    family = json.loads((source / "config.json").read_text())["model_type"]
    plain, stored, v4 = tensors_of(source), {}, family == "deepseek_v4"
    for name, tensor in plain.items():
        if QUANTISED.search(name) and "weights_proj" not in name:
            parts = random_fp4(tensor) if v4 and ".experts." in name else to_fp8(tensor, size, v4)
            tensor, scales, plain[name] = parts
            scale = name.removesuffix("weight") + ("scale" if v4 else "weight_scale_inv")
            stored[hub_name(scale, family)] = scales
        stored[hub_name(name, family)] = tensor

    def change(config):
        method = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
        if "qwen3_5" in family:
            config = {"model_type": "qwen3_5_moe", "text_config": config}
        else:
            config = old_spellings(config)
        return config | {"quantization_config": method | {"weight_block_size": [size, size]}}

    hub = rewritten(source, folder / "hub", stored, change)
    return hub, rewritten(source, folder / "plain", plain)
