"""--hf-overrides, against transformers on a config.json that was changed by hand."""

import json
import shutil

import pytest

from lockstep.model.errors import ModelError
from lockstep.model.loading.config import read_config
from lockstep.model.loading.overrides import with_overrides
from lockstep.scheduler.request import Request
from tests.support.checkpoints import edit_config, oracle, oracle_logits
from tests.support.rig import Rig, prompt

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_yarn_lengthens_the_context_and_gives_transformers_logits(qwen35, tmp_path, key):
    rope = json.loads((qwen35 / "config.json").read_text())["rope_parameters"] | YARN
    edited = shutil.copytree(qwen35, tmp_path / "edited")
    edit_config(edited, rope_parameters=rope, max_position_embeddings=16384)
    rig = Rig(qwen35, hf_overrides={key: YARN}, max_seq_len=16000, max_batch_size=1)
    answer = rig.run([Request("r", prompt(60), 3)])["r"]
    errors = [
        (oracle_logits(oracle(folder), prompt(60), answer.tokens)[0] - answer.logits[0]).abs().max()
        for folder in (edited, qwen35)
    ]
    assert errors[0] < 1e-3 < errors[1]


def test_a_nested_config_is_changed_key_by_key():
    text = {"max_position_embeddings": 100, "rope_parameters": {"rope_theta": 1, "a": 2}, "b": 3}
    changes = {"rope_theta": 9, "rope_scaling": {"type": "yarn", "factor": 2}}
    rope = {"rope_theta": 9, "a": 2, "type": "yarn", "rope_type": "yarn", "factor": 2}
    assert with_overrides({"text_config": text}, {"text_config": changes})["text_config"] == {
        "max_position_embeddings": 200,
        "rope_parameters": rope | {"original_max_position_embeddings": 100},
        "rope_theta": 9,
        "b": 3,
    }
    with pytest.raises(ModelError, match="in text_config"):
        with_overrides({"text_config": text}, changes)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"model_type": "qwen3_moe"}, "cannot change model_type"),
        ({"num_experts_per_tok": 99}, "with --hf-overrides, routes to 99"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": "x"}}, "with --hf-overrides: "),
        ({"rope_scaling": {"factor": 4}}, "RoPE's factor, which needs a type of scaling"),
        ({"rope_scaling": YARN | {"beta_fats": 9}}, "sets rope_scaling.beta_fats, which"),
        ({"num_experts_per_token": 2}, "sets num_experts_per_token, which .* does not have"),
    ],
)
def test_a_bad_override_is_refused_by_name(glm, overrides, cause):
    with pytest.raises(ModelError, match=cause):
        read_config(glm, 1, overrides)
