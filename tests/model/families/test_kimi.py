"""Kimi's checkpoints, which hold DeepSeek-V3's layers under other names."""

import json
import shutil

import torch

from lockstep.scheduler.request import Request
from tests.support.checkpoints import edit, edit_config
from tests.support.rig import Rig, prompt

REQUESTS = [Request("r", prompt(20), 8)]
REMOTE_CODE = {"auto_map": {"AutoConfig": "configuration_kimi.Config"}}


def copy_with_code(source, tmp_path):
    """Copy a checkpoint, and add the module that its config names, which must never run."""
    folder = shutil.copytree(source, tmp_path / "kimi")
    (folder / "configuration_kimi.py").write_text("raise SystemExit('the checkpoint ran')")
    edit_config(folder, model_type="kimi_k2", **REMOTE_CODE)
    return folder


def test_k2_is_served_though_transformers_does_not_know_its_type(v3, tmp_path):
    assert Rig(copy_with_code(v3, tmp_path)).bits(REQUESTS) == Rig(v3).bits(REQUESTS)


def test_k25_is_served_without_its_vision_tower(v3, tmp_path):
    folder = copy_with_code(v3, tmp_path)
    text = json.loads((folder / "config.json").read_text())
    outer = {"model_type": "kimi_k25", "text_config": text, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(outer | REMOTE_CODE))

    def nest(tensors):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)
        tensors["vision_tower.encoder.blocks.0.wo.bias"] = torch.zeros(4)
        tensors["mm_projector.proj.0.bias"] = torch.zeros(4)

    edit(folder, nest)
    rig = Rig(folder)
    assert rig.bits(REQUESTS) == Rig(v3).bits(REQUESTS)
    assert rig.plan.sizes.inputs.sizer.stored.vision_tensors == 2
