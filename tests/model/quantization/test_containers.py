"""Which modules a config quantises, and the configs that are refused before any download."""

import pytest

from lockstep.model.errors import ModelError
from tests.support.checkpoints import config_of

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = GPTQ | {"quant_method": "awq"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def compressed(targets=("Linear",), format="pack-quantized", more=None, **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | weights
    groups = {"group_0": {"targets": targets, "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    return config | (more or {})


def read(given):
    return config_of("qwen3_moe", quantization_config=given).quantization_config


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ({"bits": 4, "group_size": 64}, "quant_method None"),
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (FP8 | {"activation_scheme": "tensor"}, "activation_scheme 'tensor'"),
        (FP8 | {"weight_block_size": [128, 48]}, r"weight_block_size \[128, 48\]"),
        (FP8 | {"moe_quant_algo": "W4A8_AWQ"}, "moe_quant_algo 'W4A8_AWQ'"),
        (compressed(format="marlin-24"), "format 'marlin-24'"),
        (compressed(format="mxfp8-quantized"), "format 'mxfp8-quantized'"),
        (compressed(num_bits=3), "num_bits 3"),
        (compressed(num_bits="four"), "not valid: Expected `int`.*num_bits"),
        (compressed(type="codebook"), "type 'codebook'"),
        (compressed(type="float", group_size=64), "4-bit floats and group_size 64"),
        (compressed(type="float", symmetric=False), "symmetric False"),
        (compressed(group_size=96), "group_size 96"),
        (compressed(strategy="token"), "strategy 'token'"),
        (compressed(strategy="block"), "block_structure None"),
        (compressed(actorder="group"), "actorder 'group'"),
        (compressed(["Embedding"]), "target 'Embedding'"),
        (compressed(["re:(proj"]), r"'\(proj', which is not a regular expression"),
        (compressed(more={"sparsity_config": {"format": "sparse-24-bitmask"}}), "sparse-24"),
        (compressed(more={"transform_config": {"config_groups": {"R1": {}}}}), "transform_config"),
        (NVFP4 | {"quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        ({"quant_method": "modelopt"}, "has no quant_algo"),
        (NVFP4 | {"group_size": 32}, "NVFP4 and group_size 32"),
        (NVFP4 | {"quant_algo": "MIXED_PRECISION"}, "lists no quantized_layers"),
        (NVFP4 | {"quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, "'MXFP8'"),
        (AWQ | {"version": "GEMV"}, "version 'gemv'"),
        (AWQ | {"bits": 8}, "bits 8"),
        (AWQ | {"zero_point": False}, "zero_point False"),
        (AWQ | {"backend": "llm-awq"}, "backend 'llm-awq'"),
        (GPTQ | {"bits": 3}, "bits 3"),
        (GPTQ | {"desc_act": True}, "desc_act True"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"dynamic": {"+:.*q_proj": {"bits": 2}}}, "bits 2"),
    ],
)
def test_a_variant_that_is_not_served_is_refused_by_name(given, cause):
    with pytest.raises(ModelError, match=f"config.json .*{cause}"):
        read(given)


MODULES = {
    "q": "model.layers.1.self_attn.q_proj",
    "q11": "model.layers.11.self_attn.q_proj",
    "dense": "model.layers.0.mlp.gate_proj",
    "expert": "model.layers.1.mlp.experts.7.gate_proj",
    "shared": "model.layers.1.mlp.shared_experts.up_proj",
    "router": "model.layers.1.mlp.gate",
    "head": "lm_head",
}


@pytest.mark.parametrize(
    ("given", "quantised"),
    [
        (FP8, "q q11 dense expert shared"),
        (
            FP8 | {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate"]},
            "q q11 dense expert shared",
        ),
        (FP8 | {"activation_scheme": "static", "ignored_layers": ["model.layers.1"]}, "q11 dense"),
        (FP8 | {"modules_to_not_convert": ["model.layers.*.self_attn"]}, "dense expert shared"),
        ({"quant_method": "mxfp4"}, "expert"),
        (compressed(), "q q11 dense expert shared head"),
        (
            compressed(actorder="weight", more={"ignore": ["lm_head", "re:.*attn"]}),
            "dense expert shared",
        ),
        (compressed([r"re:.*\.gate$", MODULES["q"]]), "q router"),
        (compressed(strategy="block", block_structure="64x128", targets=["re:lm"]), "head"),
        (
            NVFP4 | {"ignore": ["lm_head", "model.layers.1.self_attn*", "*shared*"]},
            "q11 dense expert",
        ),
        (NVFP4 | {"quantized_layers": {"model.layers.1.mlp.experts": NVFP4}}, "expert"),
        (AWQ | {"modules_to_not_convert": ["mlp.gate", "self_attn"]}, "dense expert shared"),
        (
            GPTQ | {"desc_act": True, "static_groups": True, "lm_head": True},
            "q q11 dense expert shared head",
        ),
        (GPTQ | {"desc_act": True, "group_size": -1, "dynamic": {"-:.*mlp": {}}}, "q q11"),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.gate_proj"]]}, "dense"),
    ],
)
def test_a_config_names_the_modules_that_are_quantised(given, quantised):
    config = read(given)
    assert [key for key, name in MODULES.items() if config.scheme_of([name])] == quantised.split()


@pytest.mark.parametrize(
    "given",
    [
        {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
        {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {}},
    ],
)
def test_a_config_for_the_kv_cache_alone_quantises_no_weight(given):
    assert read(given) is None
