"""The layouts that particular published checkpoints have, on tiny models."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lockstep.bench.compress import compress
from lockstep.model.quantization.formats import FP4, NVFP4
from lockstep.scheduler.request import Request
from tests.support import checkpoints
from tests.support.checkpoints import assert_agrees
from tests.support.hub import quantised, rewritten, tensors_of, to_fp8
from tests.support.rig import Rig, prompt
from tests.support.weights import sizes_from_config, sizes_from_headers

REQUESTS = [Request("r", prompt(20), 4)]


def with_quantization(quantization_config):
    return lambda config: config | {"quantization_config": quantization_config}


def assert_served(packed, expanded):
    """Check the logits and the sizes without headers, and return the decoder."""
    rig = Rig(packed)
    assert_agrees(expanded, REQUESTS, rig.run(REQUESTS), tolerance=4e-4)
    sizes = sizes_from_headers(packed)
    assert sizes_from_config(packed) == sizes_from_config(packed, with_index=True) == sizes
    return rig.executor.runner.decoder


def test_gpt_oss_has_mxfp4_experts_in_blocks(tmp_path):
    source = checkpoints.build("gpt_oss", tmp_path / "source", intermediate_size=96)
    stored, plain = tensors_of(source), tensors_of(source)
    for name in [name for name in stored if re.search(r"experts\.\w+_proj$", name)]:
        experts, in_features, out_features = stored.pop(name).shape
        groups = (experts, out_features, in_features // 32)
        blocks, scales = torch.randint(256, (*groups, 16)).byte(), torch.randint(121, 124, groups)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales.byte()}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    packed = rewritten(source, tmp_path / "packed", stored, with_quantization(config))
    experts = assert_served(packed, rewritten(source, tmp_path / "plain", plain)).moes[0].experts
    assert experts.gate_up.format == experts.down.format == FP4


@pytest.mark.parametrize("listed", [True, False])
def test_deepseek_v4_has_nvfp4_experts_within_fp8(v4, tmp_path, listed):
    """NVIDIA casts MXFP4 exactly: each scale is for two groups, and is split in two factors."""
    hub, plain = quantised(v4, tmp_path, 32)
    tensors = tensors_of(hub)
    for name in [name for name in tensors if re.match(r"layers.*\.experts\..*\.scale", name)]:
        module, scales = name.removesuffix(".scale"), tensors.pop(name).float()
        global_scale = torch.tensor(2.0 ** -int(module[-1]))
        scales = (scales / global_scale).repeat_interleave(2, 1)
        tensors[f"{module}.weight"] = tensors[f"{module}.weight"].view(torch.uint8)
        tensors[f"{module}.weight_scale"] = scales.to(torch.float8_e4m3fn)
        tensors[f"{module}.weight_scale_2"] = global_scale
        tensors[f"{module}.input_scale"] = torch.tensor(0.5)
    config = json.loads((hub / "config.json").read_text())["quantization_config"]
    config |= {"moe_quant_algo": "NVFP4", "group_size": 16, "ignore": ["*.attn.*", "head", "mtp.*"]}
    if listed:
        layers = {f"layers.{n}.ffn.experts": {"quant_algo": "NVFP4"} for n in range(3)}
        config |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    packed = rewritten(hub, tmp_path / "nvfp4", tensors, with_quantization(config))
    assert assert_served(packed, plain).moes[0].experts.down.format == NVFP4


@pytest.mark.parametrize("name", ["qwen", "qwen35", "v3", "v4"])
def test_block_fp8_is_sized_without_a_list_of_what_it_leaves_out(request, tmp_path, name):
    hub, _ = quantised(request.getfixturevalue(name), tmp_path, 32)
    assert sizes_from_config(hub) == sizes_from_headers(hub)


def test_the_index_tells_which_modules_are_quantised_where_the_config_does_not(granite, tmp_path):
    hub, _ = quantised(granite, tmp_path, 32)  # Its stacked experts stay as they are.
    assert sizes_from_config(hub, with_index=True) == sizes_from_headers(hub)
    assert sizes_from_config(hub).expert_bytes < sizes_from_headers(hub).expert_bytes


@pytest.mark.parametrize(
    ("scale_key", "shape"), [("weight_scale", (1,)), ("weight_scale_inv", ())], ids=str
)
def test_fp8_may_have_static_scales_for_whole_tensors(qwen3, tmp_path, scale_key, shape):
    stored, plain = tensors_of(qwen3), tensors_of(qwen3)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        module = name.removesuffix(".weight")
        stored[name], scale, plain[name] = to_fp8(plain[name], 128, e8m0=False)
        stored[f"{module}.{scale_key}"] = scale.view(shape)
        stored[f"{module}.{'input' if shape else 'activation'}_scale"] = torch.ones(shape)
    stored["model.layers.0.self_attn.kv_scale"] = torch.ones(shape)
    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    packed = rewritten(qwen3, tmp_path / "packed", stored, with_quantization(config))
    decoder = assert_served(packed, rewritten(qwen3, tmp_path / "plain", plain))
    assert decoder.moes[0].experts.down.format.name == "FP8"


def test_stacked_experts_may_be_in_fp8(granite, tmp_path):
    stored, plain = tensors_of(granite), tensors_of(granite)
    for name in [name for name in stored if name.endswith("put_linear.weight")]:
        each = zip(*(to_fp8(weight, 32, e8m0=False) for weight in stored.pop(name)), strict=True)
        values, scales, plain[name] = map(torch.stack, each)
        name = name.replace("input_linear.weight", "experts.gate_up_proj")
        name = name.replace("output_linear.weight", "experts.down_proj")
        stored |= {name: values, f"{name}_scale_inv": scales}
    config = {"quant_method": "fp8", "weight_block_size": [32, 32], "ignored_layers": ["self_attn"]}
    packed = rewritten(granite, tmp_path / "packed", stored, with_quantization(config))
    rig = Rig(packed)
    assert_agrees(rewritten(granite, tmp_path / "plain", plain), REQUESTS, rig.run(REQUESTS), 4e-4)
    assert sizes_from_config(packed, with_index=True) == sizes_from_headers(packed)


def int4(targets, **more):
    weights = {"num_bits": 4, "group_size": 32, "symmetric": False}
    return {"config_groups": {"group_0": {"targets": targets, "weights": weights}}, **more}


def test_patterns_match_the_checkpoints_names_and_not_the_loaders(tmp_path):
    source = checkpoints.build("mixtral", tmp_path / "source", intermediate_size=64)
    recipe = int4([r"re:.*block_sparse_moe\.experts\.\d+\.w[13]$"])
    compress(source, tmp_path / "packed", tmp_path / "plain", recipe)
    experts = assert_served(tmp_path / "packed", tmp_path / "plain").moes[0].experts
    assert (experts.gate_up.format.name, experts.down.format.name) == ("int4", "plain")


def test_a_dense_mlp_is_cut_into_slices_that_stay_packed(tmp_path):
    source = checkpoints.build("llama", tmp_path / "source", intermediate_size=288)
    compress(source, tmp_path / "packed", tmp_path / "plain", int4(["Linear"]))
    slices = assert_served(tmp_path / "packed", tmp_path / "plain").moes[0].experts
    assert len(slices.shard) > 1 and slices.down.format.name == "int4"


def test_kimi_k25_has_its_quantisation_in_its_text_config(v3, tmp_path):
    recipe = int4(["re:.*mlp"], ignore=["re:.*shared_experts.*", "re:.*mlp.(gate|up|down)_proj"])
    compress(v3, tmp_path / "packed", tmp_path / "plain", recipe)
    tensors = load_file(tmp_path / "packed" / "model.safetensors")
    nested = rewritten(
        tmp_path / "packed",
        tmp_path / "nested",
        {f"language_model.{name}": tensor for name, tensor in tensors.items()},
        lambda config: {"model_type": "kimi_k25", "text_config": config},
    )
    assert assert_served(nested, tmp_path / "plain").moes[0].experts.down.format.name == "int4"
