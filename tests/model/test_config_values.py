"""A value that no model has is refused with the name of its file and key, in every family."""

import json
from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig

from lockstep.model.errors import ModelError
from lockstep.model.loading.build import BuildOptions
from lockstep.model.loading.config import read_config
from lockstep.model.loading.dry_run import ModelSizer
from tests.support.checkpoints import COMMON, FAMILIES, config_of

USUAL = [("qwen3_next", 0), ("deepseek_v3", 0), ("nemotron_h", 0)]


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("qwen3_moe", {"num_key_value_heads": 0}, "num_key_value_heads 0, but it must be a whole"),
        ("qwen3_moe", {"num_attention_heads": 0}, "num_attention_heads 0"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step 0"),
        ("qwen3_moe", {"head_dim": -8}, "head_dim -8"),
        ("qwen3_moe", {"num_local_experts": "8"}, "num_local_experts '8'"),
        ("qwen3_moe", {"rms_norm_eps": float("nan")}, "rms_norm_eps nan"),
        ("qwen3_moe", {"rope_theta": 0}, "rope_theta 0"),
        ("qwen3_moe", {"torch_dtype": "half16"}, "torch_dtype 'half16'"),
        ("qwen3_moe", {"rope_scaling": "yarn"}, "rope_scaling 'yarn', but it must be an object"),
        ("qwen3_next", {"num_hidden_layers": 10**12}, "num_hidden_layers 1000000000000"),
        ("qwen3_next", {"full_attention_interval": -1}, "full_attention_interval -1"),
        ("qwen3_5_moe", {"text_config": {"vocab_size": 10**9}}, "text_config.vocab_size 1000"),
        ("deepseek_v3", {"rope_scaling": {"type": "yarn", "factor": 0}}, "rope_scaling.factor 0"),
        ("deepseek_v4", {"swiglu_limit": -1.0}, "swiglu_limit -1.0"),
        ("granitemoe", {"logits_scaling": 0}, "logits_scaling 0"),
        (["granitemoe"], {}, "no model_type"),
    ],
)
def test_a_bad_value_is_named(family, fields, cause):
    with pytest.raises(ModelError, match=f"config.json has {cause}"):
        config_of(family, **fields)


def test_keys_that_nothing_reads_may_hold_anything_and_are_not_blamed():
    """Some published configs are dumps of every attribute that an old transformers had."""
    strays = {"no_repeat_ngram_size": 0, "pruned_heads": {}, "vision_config": {"hidden_size": 0}}
    assert config_of("deepseek_v3", n_shared_experts=0, **strays).n_shared_experts == 0
    with pytest.raises(ModelError, match=r"has kv_lora_rank 0, [^;]*$"):
        config_of("deepseek_v3", kv_lora_rank=0, **strays)
    with pytest.raises(ModelError, match="field 'use_cache'"):
        config_of("deepseek_v3", use_cache="yes", **strays)


@pytest.mark.parametrize(
    ("family", "bad"),
    [
        pytest.param(family, bad, marks=[] if (family, bad) in USUAL else pytest.mark.slow)
        for family in FAMILIES
        for bad in (0, -1, 10**12, "x", None)
    ],
)
def test_no_number_of_any_family_gives_a_traceback(family, bad, tmp_path):
    config = AutoConfig.for_model(family, **deepcopy(COMMON | FAMILIES[family]))
    stored, refused = json.loads(config.to_json_string()), set()
    for key in [key for key, value in stored.items() if type(value) in (int, float)]:
        (tmp_path / "config.json").write_text(json.dumps(stored | {key: bad}))
        try:
            ModelSizer(tmp_path, read_config(tmp_path, 1), "torch", torch.float32, BuildOptions())()
        except ModelError as error:
            refused.add(key)
            assert "config.json" in str(error)
            assert key in str(error)
    assert {"hidden_size", "num_attention_heads", "vocab_size"} <= refused
