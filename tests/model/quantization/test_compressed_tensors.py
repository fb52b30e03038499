"""Checkpoints that the compressed-tensors library writes, against the values that it decodes."""

import math

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme

from lockstep.bench.compress import compress
from lockstep.collectives.group import Group
from lockstep.model.errors import ModelError
from lockstep.model.quantization.formats import NVFP4
from lockstep.scheduler.request import Request
from tests.support import checkpoints
from tests.support.checkpoints import assert_agrees
from tests.support.hub import rewritten, tensors_of
from tests.support.rig import Rig, prompt
from tests.support.weights import loader_of, sizes_from_config, sizes_from_headers

# The library warns of each option that a later release will change.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

O_PROJ = "model.layers.0.self_attn.o_proj"


def preset(name, targets=("Linear",), **changes):
    group = preset_name_to_scheme(name, list(targets)).model_dump(exclude_none=True)
    group["weights"] |= changes
    return group


def integers(bits, targets=("Linear",), **more):
    return {"targets": list(targets), "weights": {"num_bits": bits, "type": "int", **more}}


def recipe(*groups, **more):
    return {"config_groups": {f"group_{n}": group for n, group in enumerate(groups)}, **more}


# With each, the format that it must have in memory: the name, the group size, and any zero points.
RECIPES = {
    "int4": (recipe(integers(4, group_size=32)), ("int4", 32, False)),
    "int4, asymmetric": (recipe(integers(4, group_size=16, symmetric=False)), ("int4", 16, True)),
    "int4 by channel": (
        recipe(integers(4, strategy="channel", symmetric=False)),
        ("int4", 0, True),
    ),
    "int4 in wide groups": (
        recipe(integers(4, [O_PROJ], group_size=256, symmetric=False)),
        ("int4", 128, True),
    ),
    "int4 in bytes": (
        recipe(integers(4, group_size=32), format="int-quantized"),
        ("int8", 32, False),
    ),
    "int8, asymmetric": (recipe(integers(8, group_size=32, symmetric=False)), ("int8", 32, True)),
    "int8 in bytes, asymmetric": (
        recipe(integers(8, strategy="channel", symmetric=False), format="int-quantized"),
        ("int8", 0, True),
    ),
    "W8A8": (recipe(preset("W8A8")), ("int8", 0, False)),
    "FP8 by tensor": (recipe(preset("FP8")), ("FP8", 0, False)),
    "FP8 by channel": (recipe(preset("FP8_DYNAMIC")), ("FP8", 0, False)),
    "FP8 by block": (recipe(preset("FP8_BLOCK", block_structure=[48, 32])), ("FP8", 32, False)),
    "NVFP4": (recipe(preset("NVFP4")), ("NVFP4", 16, False)),
    "MXFP4": (recipe(preset("MXFP4A16")), ("MXFP4", 32, False)),
}
MIXED = recipe(
    integers(4, group_size=16, symmetric=False),
    preset("NVFP4A16", [r"re:.*\.experts\.\d+\.(gate|up)_proj", "lm_head"]),
    preset("FP8_DYNAMIC", [r"re:.*_attn\.[qk]\w*_proj"]),
    integers(8, ["model.layers.0.self_attn.kv_b_proj"], strategy="channel"),
    ignore=["re:.*shared_experts", "model.layers.1.self_attn.o_proj"],
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """One layer in bfloat16, whose `o_proj` has 512 inputs."""
    changes = {"num_hidden_layers": 1, "head_dim": 128, "num_experts": 3, "mlp_only_layers": []}
    folder = checkpoints.build("qwen3_moe", tmp_path_factory.mktemp("source"), **changes)
    tensors = {name: tensor.bfloat16() for name, tensor in tensors_of(folder).items()}
    copy = tmp_path_factory.mktemp("bf16") / "source"
    return rewritten(folder, copy, tensors, lambda config: config | {"dtype": "bfloat16"})


def compressed(source, folder, recipe):
    compress(source, folder / "packed", folder / "expanded", recipe)
    return folder / "packed", folder / "expanded"


@pytest.mark.parametrize(("recipe", "in_memory"), RECIPES.values(), ids=RECIPES)
def test_a_scheme_is_read_exactly_and_sized_from_its_config(source, tmp_path, recipe, in_memory):
    packed, expanded = compressed(source, tmp_path, recipe)
    loader, wanted = loader_of(packed), tensors_of(expanded)
    for module in (O_PROJ, "model.layers.0.mlp.experts.2.down_proj", "lm_head"):
        values = wanted[f"{module}.weight"]
        weight = loader.host_weight(module, *values.shape)
        # The library's values have been rounded to bfloat16, in which NVFP4's may fall either way.
        differs = weight.dequantize().bfloat16() != values
        assert differs.float().mean() <= (0.01 if weight.format == NVFP4 else 0)
        torch.testing.assert_close(weight.dequantize().bfloat16(), values)
    fmt = loader.host_weight(O_PROJ, 64, 512).format
    assert (fmt.name, fmt.group_size, fmt.zero_points) == in_memory

    # A rank's shard of the head starts within a block of scales, and within a word of zero points.
    head = loader_of(packed, Group(rank=1, world_size=3)).lm_head()
    whole = loader.host_weight("lm_head", *wanted["lm_head.weight"].shape)
    assert head.shard.start % 2 and head.weight.format == whole.format
    assert head.weight.data.equal(
        whole.data[head.shard.start : head.shard.stop].to(head.weight.data)
    )
    assert sizes_from_config(packed) == sizes_from_headers(packed)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    changes = {"kv_lora_rank": 48}
    return compressed(checkpoints.build("deepseek_v3", folder / "v3", **changes), folder, MIXED)


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_a_model_in_several_schemes_gives_the_logits_of_its_decoded_weights(mixed, kernels):
    packed, expanded = mixed
    requests, rig = [Request("r", prompt(40), 6)], Rig(packed, kernels=kernels)
    assert_agrees(expanded, requests, rig.run(requests), tolerance=4e-4)
    decoder = rig.executor.runner.decoder
    assert decoder.lm_head.weight.format == decoder.moes[0].experts.gate_up.format == NVFP4
    assert decoder.moes[0].experts.down.format.zero_points
    assert [each.from_latent.format.name for each in decoder.mixers] == ["int8", "FP8", "FP8"]


def test_names_outrank_patterns_and_patterns_classes_in_the_sizes(mixed):
    assert sizes_from_config(mixed[0]) == sizes_from_headers(mixed[0])


def test_fp8_blocks_of_mlas_keys_stay_quantised_only_if_they_are_square(v3, tmp_path):
    requests = [Request("r", prompt(9), 2)]
    for block, stays in (([32, 32], True), ([16, 32], False)):
        keys = preset("FP8_BLOCK", ["re:.*kv_b_proj"], block_structure=block)
        others = preset("FP8_BLOCK", ["re:.*o_proj"], block_structure=[32, 32])
        packed, expanded = compressed(v3, tmp_path / str(stays), recipe(keys, others))
        rig = Rig(packed)
        assert_agrees(expanded, requests, rig.run(requests), tolerance=4e-4)
        assert rig.executor.runner.decoder.mixers[0].to_latent.format.quantized == stays


EXPERT = "model.layers.1.mlp.experts.3"
UP, DOWN = f"{EXPERT}.up_proj", f"{EXPERT}.down_proj"


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (f"{UP}.weight_global_scale", lambda x: x * 0, "holds 0"),
        (f"{UP}.weight_global_scale", lambda x: x * math.inf, "holds infinity"),
        (f"{UP}.weight_global_scale", lambda x: x * 0 + 1e-37, "holds .* infinite weight"),
        (f"{UP}.weight_scale", lambda x: (x.float() * math.nan).to(x.dtype), "holds NaN"),
        (f"{UP}.weight_scale", lambda x: x[:, :2].clone(), r"has shape \[32, 2\]"),
        (f"{UP}.weight_zero_point", lambda x: torch.ones(32, 4), "is not 0"),
        (f"{DOWN}.weight_scale", lambda x: x * math.nan, "holds NaN"),
        (f"{DOWN}.weight_scale", lambda x: x * 0 + 1e38, "holds .* infinite weight"),
        (f"{DOWN}.weight_zero_point", lambda x: x[1:].clone(), r"has shape \[7, 2\]"),
        (f"{DOWN}.weight_g_idx", lambda x: torch.arange(32).int() % 2, "reorders the inputs"),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(mixed, tmp_path, name, change, cause):
    tensors = tensors_of(mixed[0])
    tensors[name] = change(tensors.get(name))
    loader = loader_of(rewritten(mixed[0], tmp_path / "damaged", tensors))
    with pytest.raises(ModelError, match=f"^{name} .*{cause}"):
        loader.mlp(EXPERT, 32)
