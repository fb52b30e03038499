"""The typed configs: what they hold, and what they refuse."""

import dataclasses

import pytest

from lockstep.model.errors import ModelError
from lockstep.model.families import FAMILIES
from tests.support.checkpoints import config_of


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_config_is_frozen_all_the_way_down(model_type):
    config = config_of(model_type)
    assert type(config) is FAMILIES[config.model_type].config
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.hidden_size = 1
    # A list, a dict or transformers' own object in any field would break this.
    assert len({config, config_of(model_type)}) == 1


def test_older_spellings_give_the_same_config():
    older = config_of("qwen3_moe", rope_theta=5e5, num_experts=16, torch_dtype="float32")
    rope = {"rope_type": "default", "rope_theta": 5e5}
    assert older == config_of(
        "qwen3_moe", rope_parameters=rope, num_local_experts=16, dtype="float32"
    )
    assert older.num_experts == 16 and older.rope != config_of("qwen3_moe").rope


def test_a_model_without_rope_needs_no_rope_theta():
    rope = {"rope_type": "default", "rope_theta": None}
    assert not config_of("granitemoehybrid", rope_parameters=rope).rope.frequencies


@pytest.mark.parametrize(
    ("model_type", "fields", "cause"),
    [
        ("deepseek_v3", {"n_group": None}, "n_group None, but it must be a whole number"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method 'greedy'"),
        ("deepseek_v4", {"hc_mult": 9}, "hc_mult 9"),
        ("deepseek_v4", {"n_shared_experts": 2}, "n_shared_experts 2"),
        ("glm4_moe", {"n_routed_experts": 0}, "n_routed_experts 0"),
        ("glm4_moe", {"n_routed_experts": 8, "n_group": 8}, "1 of 8 groups of 8 experts"),
        ("granitemoe", {"num_key_value_heads": 5}, "num_key_value_heads 5, which must divide"),
        ("qwen3_moe", {"use_sliding_window": True}, "use_sliding_window True"),
        ("qwen3_next", {"linear_num_key_heads": 5}, "linear_num_key_heads 5"),
        ("qwen3_5_moe_text", {"linear_conv_kernel_dim": 17}, "linear_conv_kernel_dim 17"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(model_type, fields, cause):
    with pytest.raises(ModelError, match=rf"config\.json .*{cause}"):
        config_of(model_type, **fields)
