"""Weights that are not finite, or would not be in the model, are refused by name."""

import math
import re
import shutil

import pytest
import torch

from lockstep.collectives.group import Group
from lockstep.model.errors import ModelError
from lockstep.model.families import FAMILIES
from lockstep.model.kernels.reference.ops import TorchKernels
from lockstep.model.loading.checkpoint import Checkpoint
from lockstep.model.loading.config import read_config
from lockstep.model.loading.finite import value_fault
from lockstep.model.loading.loader import Loader
from lockstep.ranks.startup.consensus import StartupError
from tests.support.checkpoints import edit
from tests.support.hub import quantised, rewritten, tensors_of
from tests.support.rig import Rig


def build(folder):
    """Load the model and any MTP module, without the rest of start-up."""
    config = read_config(folder, 1)
    family = FAMILIES[config.model_type]
    ops = TorchKernels(torch.device("cpu"), torch.bfloat16)
    loader = Loader(Checkpoint(folder, family.aliases), config, ops, Group())
    decoder = family.build(loader)
    if family.load_mtp:
        family.load_mtp(loader, decoder)


def refusal(source, tmp_path, name, value, dtype=None):
    """Return the error for a checkpoint in which one tensor's last element is `value`."""
    tensors = tensors_of(source)
    tensors[name] = tensor = tensors[name].to(dtype)
    tensor.view(torch.uint8 if tensor.itemsize == 1 else tensor.dtype).view(-1)[-1] = value
    with pytest.raises(ModelError, match=f"^{re.escape(name)} in ") as caught:
        build(rewritten(source, tmp_path / "damaged", tensors))
    return str(caught.value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_value_is_found_wherever_it_lies_in_a_vector_loop(dtype):
    for index in range(131):
        for value, fault in [(math.nan, "NaN"), (math.inf, "infinity")]:
            for sign, sign_of_others in [(1, 1), (1, -1), (-1, 1), (-1, -1)]:
                values = torch.full([131], sign_of_others, dtype=dtype)
                values[index] = math.copysign(value, sign)
                assert value_fault(values) == fault


def test_an_empty_tensor_is_sound():
    assert value_fault(torch.empty(0, 8)) is None


def test_exactly_the_fp8_codes_that_decode_to_nan_are_found():
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    assert [bool(value_fault(code)) for code in codes.split(1)] == codes.float().isnan().tolist()


def test_every_value_that_a_family_loads_is_checked(tiny, monkeypatch):
    checked = []
    monkeypatch.setattr(
        "lockstep.model.loading.checkpoint.value_fault", lambda x: checked.append(x.numel())
    )
    build(tiny)
    stored = sum(x.numel() for x in tensors_of(tiny).values() if x.is_floating_point())
    assert sum(checked) >= stored


@pytest.mark.parametrize(
    ("model", "name", "value", "dtype", "fault"),
    [
        ("glm", "model.layers.1.mlp.gate.weight", math.nan, None, "NaN"),
        ("glm", "model.layers.1.mlp.gate.e_score_correction_bias", math.nan, None, "NaN"),
        ("glm", "model.layers.3.eh_proj.weight", -math.inf, torch.bfloat16, "infinity"),
        ("glm", "model.embed_tokens.weight", 3.4e38, None, "3.4e+38"),
        ("glm", "model.norm.weight", -1e39, torch.float64, "-1e+39"),
        ("granite", "model.layers.0.block_sparse_moe.input_linear.weight", math.nan, None, "NaN"),
        ("qwen", "model.layers.0.linear_attn.A_log", 89, None, "89"),
        ("mamba", "model.layers.1.mamba.A_log", 89, None, "89"),
    ],
)
def test_a_plain_tensor_is_refused(request, tmp_path, model, name, value, dtype, fault):
    folder = request.getfixturevalue(model)
    assert f"holds {fault}" in refusal(folder, tmp_path, name, value, dtype)


@pytest.fixture(scope="module")
def quantised_v4(v4, tmp_path_factory):
    return quantised(v4, tmp_path_factory.mktemp("quantised"), 32)[0]


@pytest.mark.parametrize(
    ("name", "value", "dtype", "fault"),
    [
        ("layers.0.attn.wq_a.weight", 0xFF, None, "NaN"),
        ("layers.0.attn.wq_a.scale", 255, None, "NaN"),
        ("layers.0.attn.wq_a.scale", 127 + 120, None, "1.329e+36"),
        ("layers.0.attn.wq_a.scale", math.nan, torch.float32, "NaN"),
        ("layers.0.attn.wq_a.scale", 1e36, torch.float32, "1e+36"),
        ("layers.1.ffn.experts.5.w1.scale", 255, None, "NaN"),
        ("layers.1.ffn.experts.5.w1.scale", 255, torch.uint8, "NaN"),
        ("layers.1.ffn.experts.5.w1.scale", 127 + 126, None, "8.507e+37"),
    ],
)
def test_a_quantised_tensor_is_refused(quantised_v4, tmp_path, name, value, dtype, fault):
    assert f"holds {fault}" in refusal(quantised_v4, tmp_path, name, value, dtype)


def test_a_draft_model_is_refused(granite, draft, tmp_path):
    folder = shutil.copytree(draft, tmp_path / "draft")
    edit(folder, lambda tensors: tensors["fc.weight"][0, 0].fill_(math.nan))
    with pytest.raises(StartupError, match=f"fc.weight in {folder}.* holds NaN"):
        Rig(granite, speculative="dflash", draft_model=str(folder))
