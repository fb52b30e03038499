"""Checkpoints that ModelOpt, AutoAWQ and GPTQModel wrote, against the values that they decode."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lockstep.collectives.group import Group
from lockstep.model.errors import ModelError
from lockstep.model.loading.config import read_config
from tests.support.checkpoints import edit, edit_config
from tests.support.weights import loader_of, sizes_from_config, sizes_from_headers

FIXTURES = Path(__file__).with_name("fixtures")  # write.py there made them.
# The formats in memory of q_proj, o_proj, the experts and the head.
FORMATS = {
    "modelopt_nvfp4": ["NVFP4", "NVFP4", "NVFP4", "plain"],
    "modelopt_fp8": ["FP8", "FP8", "FP8", "plain"],
    "modelopt_mixed": ["FP8", "FP8", "NVFP4", "NVFP4"],
    "awq": ["int4", "int4", "int4", "plain"],
    "gptq": ["int4", "int8", "int4", "int4"],
    "gptq_v2": ["int4", "int8", "int4", "plain"],
}
Q_PROJ, O_PROJ = "model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.o_proj"


def copied(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / name)


@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_has_the_values_that_its_library_decodes(name):
    loader, decoded = loader_of(FIXTURES / name), load_file(FIXTURES / name / "decoded.safetensors")
    formats = {}
    for module, values in decoded.items():
        weight = loader.host_weight(module, *values.shape)
        assert weight.dequantize().equal(values), module
        part = loader.host_weight(module, *values.shape, rows=range(11, 22))
        assert part.data.equal(weight.data[11:22])
        formats[module] = weight.format.name
    modules = (Q_PROJ, O_PROJ, "model.layers.0.mlp.experts.1.up_proj", "lm_head")
    assert [formats.get(module, "plain") for module in modules] == FORMATS[name]


@pytest.mark.parametrize("name", FORMATS)
def test_every_tensor_is_accepted_and_the_config_alone_gives_the_sizes(name):
    assert sizes_from_config(FIXTURES / name) == sizes_from_headers(FIXTURES / name)


@pytest.mark.parametrize("name", ["modelopt_nvfp4", "modelopt_fp8", "modelopt_mixed"])
def test_either_of_modelopts_files_is_enough(name, tmp_path):
    wanted = read_config(FIXTURES / name, 1).quantization_config
    (copied(name, tmp_path / "first") / "hf_quant_config.json").unlink()
    edit_config(folder := copied(name, tmp_path), quantization_config=None)
    assert wanted and read_config(tmp_path / "first" / name, 1).quantization_config == wanted
    assert read_config(folder, 1).quantization_config == wanted
    assert read_config(folder, 1, {"rms_norm_eps": 0.1}).quantization_config == wanted


def test_fused_parts_keep_their_own_global_scales(tmp_path):
    scale = "model.layers.0.self_attn.k_proj.weight_scale_2"
    edit(folder := copied("modelopt_nvfp4", tmp_path), lambda tensors: tensors[scale].mul_(4))
    loader, decoded = loader_of(folder), load_file(folder / "decoded.safetensors")
    qkv = loader.attention("model.layers.0.self_attn").qkv
    q, k, v = (decoded[f"model.layers.0.self_attn.{part}_proj"] for part in "qkv")
    assert not qkv.next_part
    assert loader.ops.linear(torch.eye(32), qkv).T.equal(torch.cat([q, 4 * k, v]))


def test_each_rank_reads_its_own_rows_of_a_quantised_head():
    wanted = load_file(FIXTURES / "gptq" / "decoded.safetensors")["lm_head"]
    heads = [loader_of(FIXTURES / "gptq", Group(rank, 3)).lm_head() for rank in range(3)]
    assert torch.cat([head(torch.eye(32)) for head in heads], 1).T.equal(wanted)


def test_the_zero_biases_that_autogptq_adds_are_accepted_and_others_are_not(tmp_path):
    folder, bias = copied("gptq", tmp_path), f"{O_PROJ}.bias"
    edit(folder, lambda tensors: tensors.update({bias: torch.zeros(32).half()}))
    assert sizes_from_headers(folder) == sizes_from_headers(FIXTURES / "gptq")
    edit(folder, lambda tensors: tensors[bias][5].fill_(1))
    with pytest.raises(ModelError, match=f"tensor {bias} that"):
        sizes_from_headers(folder)


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        ("gptq", "g_idx", 1, "reorders the inputs"),
        ("gptq", "scales", math.inf, "holds infinity"),
        ("awq", "scales", math.nan, "holds NaN"),
        ("modelopt_nvfp4", "weight_scale_2", math.nan, "holds NaN"),
        ("modelopt_nvfp4", "weight_scale_2", 1e36, "holds 1e.36"),
        ("modelopt_fp8", "weight_scale", 1e36, "holds 1e.36"),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(tmp_path, name, key, value, cause):
    def damage(tensors):
        tensors[f"{O_PROJ}.{key}"].view(-1)[0] = value

    edit(folder := copied(name, tmp_path), damage)
    with pytest.raises(ModelError, match=f"^{O_PROJ}.{key} .*{cause}"):
        loader_of(folder).host_weight(O_PROJ, 32, 64)


def test_packed_tensors_without_their_config_are_refused(tmp_path):
    edit_config(folder := copied("awq", tmp_path), quantization_config=None)
    with pytest.raises(ModelError, match="qweight is packed by AWQ or GPTQ, but config"):
        sizes_from_headers(folder)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", r"Cannot read \S*hf_quant_config.json"),
        ("[]", r"hf_quant_config.json has a quantisation config that is not valid"),
        (
            json.dumps({"quantization": {"quant_algo": "W4A16_AWQ"}}),
            r"hf_quant_config.json has ModelOpt quantisation with quant_algo 'W4A16_AWQ'",
        ),
    ],
)
def test_an_error_in_modelopts_own_file_names_it(tmp_path, text, cause):
    edit_config(folder := copied("modelopt_fp8", tmp_path), quantization_config=None)
    (folder / "hf_quant_config.json").write_text(text)
    with pytest.raises(ModelError, match=cause):
        read_config(folder, 1)
