"""Tiny checkpoints, rewritten with the hub's names, config spellings and quantisation."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from ranks.startup import StartupError
from scheduler.request import Request
from tests.support.checkpoints import assert_agrees
from tests.support.rig import Rig, prompt

REQUESTS = [Request("r", prompt(135), 10)]
# As on the hub, the gates of recurrent layers, routers, compressors and embeddings are not.
QUANTISED = re.compile(
    r"(proj(_qkvz?|_z|_with_mqa)?|attn\.w(q_.|kv|o_.)|wq_b|\.w[123]|mlp\.\w+_linear)\.weight"
)


def tensors_of(folder):
    return {
        k: v.clone() for path in folder.glob("*.safetensors") for k, v in load_file(path).items()
    }


def rewritten(source, folder, tensors, change=dict):
    """In two shards."""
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


def fp8(weight, size, powers):
    """Codes, scales, and what they stand for."""
    grid = [-(-side // size) for side in weight.shape]
    scales = weight.abs().max() / 448 * (1 + 3 * torch.rand(grid))
    scales = scales.log2().ceil().exp2() if powers else scales
    spread = scales.repeat_interleave(size, 0).repeat_interleave(size, 1)
    spread = spread[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales.to(torch.float8_e8m0fnu) if powers else scales, codes.float() * spread


def fp4(weight):
    codes = torch.randint(-128, 128, (weight.shape[0], weight.shape[1] // 2), dtype=torch.int8)
    scales = torch.randint(122, 125, (weight.shape[0], weight.shape[1] // 32), dtype=torch.uint8)
    expanded = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return codes, scales.view(torch.float8_e8m0fnu), expanded


def hub_name(name, family):
    if family == "deepseek_v4":
        name = name.removeprefix("model.").replace("embed_tokens", "embed")
        return name.replace("hc_head.hc_", "hc_head_").replace(".attn.norm.", ".attn.kv_norm.")
    return re.sub(r"^model\.", "model.language_model.", name) if "qwen3_5" in family else name


def old_spellings(config):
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
    """A checkpoint as the hub would have it, and one of its expanded weights."""
    torch.manual_seed(0)
    family = json.loads((source / "config.json").read_text())["model_type"]
    plain, stored, v4 = tensors_of(source), {}, family == "deepseek_v4"
    for name, tensor in plain.items():
        if QUANTISED.search(name) and "weights_proj" not in name:
            parts = fp4(tensor) if v4 and ".experts." in name else fp8(tensor, size, v4)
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

    return rewritten(source, folder / "hub", stored, change), rewritten(
        source, folder / "plain", plain
    )


@pytest.mark.parametrize(
    ("name", "size", "kernels"),
    [
        *((name, 32, "native") for name in ("granite", "mamba", "glm", "qwen3", "qwen", "qwen35")),
        ("v3", 32, "native"),
        ("v3", 128, "native"),
        ("v3", 32, "torch"),
        ("v4", 32, "native"),
        ("v4", 128, "native"),
    ],
)
def test_a_hub_checkpoint_gives_the_logits_of_its_expanded_weights(
    request, tmp_path, name, size, kernels
):
    hub, plain = quantised(request.getfixturevalue(name), tmp_path, size)
    rig = Rig(hub, kernels=kernels, speculative="auto")
    assert_agrees(plain, REQUESTS, rig.run(REQUESTS), tolerance=4e-4)
    twin = Rig(plain, kernels=kernels, speculative="auto")
    assert rig.plan.sizes.case.method == twin.plan.sizes.case.method
    # Granite's experts are stored fused, and stay as they are.
    share = 0.95 if name in ("granite", "mamba") else 0.7
    assert rig.plan.terms(0).weights < share * twin.plan.terms(0).weights


def test_whole_blocks_of_v3s_keys_stay_quantised(v3, tmp_path):
    decoder = Rig(quantised(v3, tmp_path, 32)[0]).executor.device.decoder
    assert decoder.mixers[0].to_latent.format.bits == 8


EXPERT = "layers.1.ffn.experts.5.w1"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda t: t.pop("layers.0.attn.wq_a.scale"),
            r"no tensor \S*layers.0.attn.wq_a.weight_scale",
        ),
        (lambda t: t.pop(f"{EXPERT}.scale"), f"{EXPERT}.weight is I8"),
        (
            lambda t: t.update({f"{EXPERT}.scale": t[f"{EXPERT}.scale"][:, :1].clone()}),
            rf"{EXPERT}.scale has shape \[32, 1\]",
        ),
        (
            lambda t: t.update({f"{EXPERT}.scale": t[f"{EXPERT}.scale"].float()}),
            f"{EXPERT}.scale is F32",
        ),
        (lambda t: t.update({f"{EXPERT}.weight": torch.ones(32, 64)}), "not quantised alike"),
        (
            lambda t: t.update({"embed.weight": t["embed.weight"].to(torch.float8_e4m3fn)}),
            "embed.weight is F8_E4M3",
        ),
        (
            lambda t: t.update(
                {"layers.1.attn.wo_b.weight": torch.ones(64, 32).to(torch.float8_e5m2)}
            ),
            "wo_b.weight is F8_E5M2",
        ),
        (
            lambda t: t.update({"layers.1.attn.wo_b.bias": torch.ones(64)}),
            "tensor layers.1.attn.wo_b.bias that",
        ),
        (
            lambda t: t.update({"layers.3.attn_norm.weight": torch.ones(64)}),
            "tensor layers.3.attn_norm.weight that",
        ),
    ],
)
def test_a_tensor_is_refused_by_name_before_any_is_loaded(v4, tmp_path, monkeypatch, damage, cause):
    hub, _ = quantised(v4, tmp_path, 32)
    damage(tensors := tensors_of(hub))
    monkeypatch.setattr("model.checkpoint.Checkpoint.read", None)
    with pytest.raises(StartupError, match=cause):
        Rig(rewritten(hub, tmp_path / "damaged", tensors))


@pytest.mark.parametrize("row", [[0, 1, 8], [2, 5, 2], [-1, 0, 1]])
def test_a_bad_routing_table_is_refused(v4, tmp_path, row):
    tensors = tensors_of(v4)
    tensors["model.layers.0.ffn.gate.tid2eid"][7] = torch.tensor(row)
    with pytest.raises(StartupError, match="tid2eid must give each token different experts"):
        Rig(rewritten(v4, tmp_path / "damaged", tensors))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"quant_method": "compressed-tensors"}, "quant_method 'compressed-tensors'"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "activation_scheme 'static'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 48]}, r"weight_block_size \[128, 48\]"),
    ],
)
def test_another_quantisation_is_refused_by_name(qwen3, tmp_path, fields, cause):
    folder = rewritten(qwen3, tmp_path / "other", {}, lambda c: c | {"quantization_config": fields})
    with pytest.raises(StartupError, match=cause):
        Rig(folder)


def test_another_kind_of_drafter_and_a_vision_tower_are_left_alone(v4, tmp_path):
    tensors = {k: v for k, v in tensors_of(v4).items() if "e_proj" not in k}
    tensors |= {"mtp.0.main_proj.weight": torch.ones(2), "model.visual.pos.weight": torch.ones(2)}
    with capture_logs() as logs:
        rig = Rig(rewritten(v4, tmp_path / "other", tensors), speculative="auto")
    assert rig.plan.sizes.case.method == "lookup"
    assert any("skipping the vision tower's 1 tensors" in record["event"] for record in logs)
