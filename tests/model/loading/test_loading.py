"""What a rank reads of a checkpoint, and which checkpoints it refuses."""

import json
import re
import shutil

import pytest
import torch

from lockstep.collectives.group import Group
from lockstep.config import FrontendConfig
from lockstep.frontend.served_model import ServedModel
from lockstep.model.families import FAMILIES
from lockstep.model.kernels.reference.ops import TorchKernels
from lockstep.model.loading.checkpoint import Checkpoint
from lockstep.model.loading.config import read_config
from lockstep.model.loading.loader import Loader
from lockstep.ranks.startup.consensus import StartupError
from lockstep.scheduler.request import Request
from tests.support.checkpoints import edit, edit_config, oracle
from tests.support.rig import Rig, prompt

NORM = "model.norm.weight"
REQUEST = Request("r", prompt(20), 20)


def test_a_rank_reads_only_its_own_experts(tiny):
    config, experts = read_config(tiny, 3), set()
    checkpoint = Checkpoint(tiny, FAMILIES[config.model_type].aliases)
    read = checkpoint.read

    def spy(name, shape, *part, **more):
        if ".experts." in name:
            experts.add(part[0] if len(shape) == 3 else int(name.split(".")[5]))
        return read(name, shape, *part, **more)

    checkpoint.read = spy
    ops = TorchKernels(torch.device("cpu"), torch.float32)
    FAMILIES[config.model_type].build(Loader(checkpoint, config, ops, Group(rank=1, world_size=3)))
    assert experts == ({2, 3} if config.model_type.startswith("granite") else {2, 3, 4})


def configured(**changes):
    return lambda folder: edit_config(folder, **changes)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: edit(f, lambda t: t.pop(NORM)), f"no tensor {NORM}"),
        (lambda f: edit(f, lambda t: t.update({NORM: torch.ones(3)})), rf"{NORM} has shape \[3\]"),
        (lambda f: edit(f, lambda t: t.update({NORM: t[NORM].char()})), "quantised"),
        (lambda f: edit(f, lambda t: t[NORM].fill_(torch.nan)), f"{NORM} in .* holds NaN"),
        (lambda f: edit(f, lambda t: t[NORM].fill_(3e38)), "warm-up step failed"),
        (lambda f: (f / "model.safetensors").unlink(), "neither model.safetensors"),
        (lambda f: (f / "config.json").write_text("{"), "Cannot read .*config.json"),
        (lambda f: (f / "config.json").unlink(), "Cannot read .*config.json"),
        (configured(hidden_act="gelu"), "hidden_act 'gelu'"),
        (configured(quantization_config={"quant_method": "hqq"}), "quant_method 'hqq'"),
        (configured(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "type 'dynamic'"),
        (configured(num_experts_per_tok=9), "9 of 4 experts"),
        (configured(n_group=3), "3 groups"),
        (configured(topk_group=1), "3 of 2 experts"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(glm, tmp_path, damage, cause):
    damage(folder := shutil.copytree(glm, tmp_path / "copy"))
    with pytest.raises(StartupError, match=cause):
        Rig(folder)


def test_a_missing_shard_is_named(granite, tmp_path):
    folder = shutil.copytree(granite, tmp_path / "copy")
    shard = sorted(folder.glob("model-*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(StartupError, match=shard.name):
        Rig(folder)


def test_auto_finds_an_mtp_module_by_its_tensors(glm, tmp_path):
    assert Rig(glm, speculative="auto").executor.runner.decoder.drafter
    folder = shutil.copytree(glm, tmp_path / "copy")
    edit(folder, lambda tensors: [tensors.pop(n) for n in list(tensors) if "layers.3." in n])
    assert Rig(folder, speculative="auto").executor.runner.decoder.drafter is None
    with pytest.raises(StartupError, match="needs an MTP head"):
        Rig(folder, speculative="mtp")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mamba_d_conv": 17}, "mamba_d_conv 17"),
        ({"mamba_n_groups": 3}, "mamba_n_groups 3"),
        ({"time_step_limit": [0.0, 1.0]}, "time_step_limit"),
        ({"layer_types": ["sliding_attention"] * 3}, "'sliding_attention'"),
    ],
)
def test_a_hybrid_that_would_be_computed_wrongly_is_refused(mamba, tmp_path, changes, cause):
    edit_config(folder := shutil.copytree(mamba, tmp_path / "copy"), **changes)
    with pytest.raises(StartupError, match=cause):
        Rig(folder)


def test_granites_older_names_for_layer_types_are_understood(mamba, tmp_path):
    folder = shutil.copytree(mamba, tmp_path / "copy")
    edit_config(folder, layer_types=["mamba", "mamba", "attention"])
    assert Rig(folder).bits([REQUEST]) == Rig(mamba).bits([REQUEST])


def test_qwen35_loads_as_the_hub_has_it(qwen35, tmp_path):
    """There it is nested beside a vision tower, and each layer's experts are in two tensors."""
    folder = shutil.copytree(qwen35, tmp_path / "copy")
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({"model_type": "qwen3_5_moe", "text_config": text})
    )
    fused = oracle(qwen35).state_dict()

    def rearrange(tensors):
        for name in [name for name in tensors if name.startswith("model.")]:
            del tensors[name]
        for name, tensor in fused.items():
            tensors[re.sub(r"^model\.", "model.language_model.", name)] = tensor.clone()
        tensors["model.visual.pos_embed.weight"] = torch.zeros(4, 4)

    edit(folder, rearrange)
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in Checkpoint(folder)
    rig = Rig(folder, speculative="mtp", num_drafts=1)
    assert rig.bits([REQUEST]) == Rig(qwen35).bits([REQUEST])
    assert rig.scheduler.stats().accepted_tokens
    assert 0 in ServedModel(folder, FrontendConfig(["m"])).eos_tokens
