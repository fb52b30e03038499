"""Newer families as the hub has them: beside a vision tower, with extra tensors, or older keys."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from lockstep.model.errors import ModelError
from lockstep.scheduler.request import Request
from tests.support import checkpoints
from tests.support.checkpoints import config_of, oracle, tensors_of
from tests.support.rig import Rig, prompt

REQUESTS = [Request("r", prompt(40), 12)]
TOWER = {"hidden_size": 32, "intermediate_size": 32}
PIXTRAL = TOWER | {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("wrapper", "family", "tower"),
    [
        (
            "glm5_next",
            "glm5_next_text",
            TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64},
        ),
        ("mistral3", "mistral4", PIXTRAL),
        ("mistral3", "mistral", PIXTRAL),
    ],
)
@torch.no_grad()
def test_a_language_model_beside_a_vision_tower(tiny_of, tmp_path, wrapper, family, tower):
    alone = oracle(tiny_of(family))
    parts = {"text_config": alone.config.to_dict(), "vision_config": tower}
    config = AutoConfig.for_model(wrapper, **parts, tie_word_embeddings=False)
    whole = AutoModelForImageTextToText.from_config(config, **checkpoints.EAGER)
    whole.model.language_model.load_state_dict(alone.model.state_dict())
    whole.lm_head.load_state_dict(alone.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    checkpoints.save_tokenizer(tmp_path)
    answer = Rig(tmp_path).run(REQUESTS)["r"]
    wanted = checkpoints.oracle_logits(whole.eval(), prompt(40), answer.tokens)
    torch.testing.assert_close(torch.stack(answer.logits), wanted, atol=4e-4, rtol=0)


def copy_with(source, folder, rename=str, extra=()):
    tensors = {rename(name): tensor for name, tensor in tensors_of(source).items()}
    save_file(tensors | {name: torch.ones(4) for name in extra}, folder / "model.safetensors")
    (folder / "config.json").write_text((source / "config.json").read_text())
    checkpoints.save_tokenizer(folder)
    return folder


def test_hy3s_mtp_module_under_the_hubs_names_drafts_the_same(tiny_of, tmp_path):
    def rename(name):
        name = name.replace("shared_head.norm", "final_layernorm")
        name = name.replace("mlp.gate.weight", "mlp.router.gate.weight")
        name = name.replace("e_score_correction_bias", "expert_bias")
        return name.replace("shared_experts", "shared_mlp")

    folders = tiny_of("hy_v3"), copy_with(tiny_of("hy_v3"), tmp_path, rename)
    rigs = [Rig(folder, speculative="mtp") for folder in folders]
    assert rigs[0].bits(REQUESTS) == rigs[1].bits(REQUESTS)
    first, second = (rig.scheduler.stats().accepted_tokens for rig in rigs)
    assert first == second > 0


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("glm5_next_text", ["model.layers.3.eh_proj.weight", "model.layers.3.enorm.weight"]),
        ("hy_v4", ["model.mtp_layers.0.eh_proj.weight"]),
        ("mimo_v2_flash", ["model.mtp.layers.0.eh_proj.weight"]),
    ],
)
def test_an_mtp_module_that_is_not_run_is_left_alone(tiny_of, tmp_path, family, extra):
    folder = copy_with(tiny_of(family), tmp_path, extra=extra)
    assert Rig(folder).bits(REQUESTS) == Rig(tiny_of(family)).bits(REQUESTS)


def test_glm_5_3s_published_keys_are_read():
    text = {
        "num_hidden_layers": 4, "head_dim": 0, "qk_rope_head_dim": 0, "index_kpool": 4,
        "layer_types": ["linear_attention"] * 3 + ["deepseek_sparse_attention"],
        "linear_attn_config": {"num_heads": 8, "gate_lower_bound": -4.0}, "mhc": True,
    }  # fmt: skip
    config = config_of("glm5_next", text_config=text)
    assert (config.linear_num_heads, config.min_log_decay, config.num_selected) == (8, -4, 512)
    assert config.layer_types[3] == "indexed_attention"


def test_mimos_published_keys_must_be_what_transformers_takes_them_for():
    published = json.loads(
        '{"rope_theta": 5000000, "swa_rope_theta": 10000, "partial_rotary_factor": 0.334, '
        '"sliding_window": 128, "layernorm_epsilon": 1e-5, "routed_scaling_factor": null, '
        '"n_shared_experts": null, "scoring_func": "sigmoid", "moe_layer_freq": [0, 1]}'
    )
    config = config_of("mimo_v2_flash", **published)
    assert (config.rope, config.sliding_window) == (config_of("mimo_v2_flash").rope, 128)
    with pytest.raises(ModelError, match="has swa_rope_theta 20000, which is not supported"):
        config_of("mimo_v2_flash", **published | {"swa_rope_theta": 20000})


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("glm5_next_text", {"index_kpool": 2}, "index_kpool 2, not a multiple of 4"),
        ("glm5_next_text", {"index_kpool_always_select_tail": False}, "select_tail False"),
        ("glm5_next_text", {"linear_lower_bound": 1.0}, "linear_lower_bound 1.0"),
        ("mimo_v2_flash", {"v_head_dim": 256}, "v_head_dim 256"),
        ("mistral4", {"n_group": 4}, "n_group 4"),
        ("mistral3", {"text_config": {"model_type": "ministral3"}}, "family 'ministral3'"),
    ],
)
def test_what_the_layers_cannot_compute_is_refused(family, fields, cause):
    with pytest.raises(ModelError, match=cause):
        config_of(family, **fields)
