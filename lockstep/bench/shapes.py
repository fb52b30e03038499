"""Configs for benchmarks with random weights.

Each has a published model's layer sizes, but fewer layers and experts. A key that is left out takes
transformers' default.
"""

from typing import Any

SHAPES: dict[str, dict[str, Any]] = {
    # DeepSeek-V3.
    "deepseek_v3": {
        "num_hidden_layers": 4, "first_k_dense_replace": 0, "n_routed_experts": 12, "n_group": 3,
        "topk_group": 2, "num_mtp_layers": 0,
    },
    # DeepSeek-V4-Flash.
    "deepseek_v4": {
        "num_hidden_layers": 6, "compress_ratios": [0, 0, 4, 128, 4, 128], "n_routed_experts": 12,
        "num_nextn_predict_layers": 0,
    },
    # GLM-4.5-Air.
    "glm4_moe": {
        "num_hidden_layers": 6, "head_dim": 128, "n_routed_experts": 16, "attention_bias": True,
        "num_mtp_layers": 0,
    },
    # GLM-5.3-Flash.
    "glm5_next_text": {
        "num_hidden_layers": 4, "mlp_layer_types": ["sparse"] * 4, "n_routed_experts": 12,
        "index_kpool": 4,
    },
    # gpt-oss-120b.
    "gpt_oss": {"num_hidden_layers": 6, "num_local_experts": 12},
    # Granite-4.0-H-Tiny.
    "granitemoehybrid": {
        "intermediate_size": 512, "tie_word_embeddings": True, "max_position_embeddings": 32768,
        "vocab_size": 100352, "hidden_size": 1536, "num_hidden_layers": 10,
        "num_attention_heads": 12, "num_key_value_heads": 4, "num_local_experts": 32,
        "num_experts_per_tok": 6, "mamba_n_heads": 48, "mamba_d_state": 128,
        "layer_types": [*["linear_attention"] * 5, "full_attention", *["linear_attention"] * 4],
    },
    # Hy3.
    "hy_v3": {"num_hidden_layers": 5, "mlp_layer_types": ["sparse"] * 5, "num_experts": 12},
    # transformers' Hy4, which is narrower than Hy4-preview.
    "hy_v4": {"num_hidden_layers": 8, "n_routed_experts": 16},
    # Kimi-Linear-48B-A3B.
    "kimi_linear": {"num_hidden_layers": 9, "num_local_experts": 16},
    # MiMo-V2-Flash.
    "mimo_v2_flash": {
        "num_hidden_layers": 4, "mlp_layer_types": ["sparse"] * 4, "n_routed_experts": 12,
    },
    # Mistral Small 4.
    "mistral4": {"num_hidden_layers": 6, "n_routed_experts": 8},
    # Qwen3.5-35B-A3B.
    "qwen3_5_moe_text": {"num_hidden_layers": 12, "num_experts": 16},
    # Qwen3-30B-A3B.
    "qwen3_moe": {"num_hidden_layers": 12, "head_dim": 128, "num_experts": 16},
    # Qwen3-Next-80B-A3B.
    "qwen3_next": {"num_hidden_layers": 12, "num_experts": 20},
}  # fmt: skip

_TINY = {
    "vocab_size": 515, "hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4,
    "num_key_value_heads": 2, "num_experts_per_tok": 3, "max_position_embeddings": 512,
    "intermediate_size": 64,
}  # fmt: skip
_MOE = _TINY | {"head_dim": 32, "moe_intermediate_size": 64}
_GROUPED = _MOE | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
_HYBRID = {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
_DELTA_NET = _MOE | _HYBRID | {
    "num_experts": 8, "shared_expert_intermediate_size": 64, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 32,
}  # fmt: skip
_LATENT = _GROUPED | {
    "num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8, "v_head_dim": 32, "head_dim": None,
}  # fmt: skip
# Between them, these have every kind of layer, at a size where a step takes about a millisecond.
TINY_SHAPES: dict[str, dict[str, Any]] = {
    "deepseek_v3": _LATENT,
    "deepseek_v4": _MOE | {
        "num_key_value_heads": 1, "qk_rope_head_dim": 8, "q_lora_rank": 64, "o_groups": 2,
        "o_lora_rank": 32, "n_routed_experts": 8, "index_n_heads": 4, "index_head_dim": 16,
        "index_topk": 6, "compress_ratios": [0, 4, 128], "num_hash_layers": 1,
        "num_nextn_predict_layers": 0,
    },
    "glm4_moe": _GROUPED,
    "glm5_next_text": _LATENT | {
        "qk_rope_head_dim": None, "linear_num_heads": 4, "linear_head_dim": 16, "index_n_heads": 4,
        "index_head_dim": 16, "index_topk": 4, "index_kpool": 4, "pad_token_id": 1,
        "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
    },
    "glm_moe_dsa": _LATENT | {"index_n_heads": 4, "index_head_dim": 16, "index_topk": 6},
    "gpt_oss": _TINY | {"num_local_experts": 8, "head_dim": 32, "sliding_window": 8},
    "granitemoe": _TINY | {"num_local_experts": 8},
    "granitemoehybrid": _TINY | _HYBRID | {
        "num_local_experts": 8, "shared_intermediate_size": 64, "mamba_n_heads": 4,
        "mamba_d_state": 16,
    },
    "llama": _TINY | {"intermediate_size": 500},
    "mimo_v2_flash": _GROUPED | {"head_dim": 48, "v_head_dim": 32, "sliding_window": 8},
    "minimax_m2": _TINY | {"num_local_experts": 8, "head_dim": 32, "rotary_dim": 16},
    "nemotron_h": _MOE | {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "moe"],
        "num_hidden_layers": None, "moe_shared_expert_intermediate_size": 64,
        "moe_latent_size": 64, "mamba_num_heads": 4, "n_groups": 2, "ssm_state_size": 16,
    },
    "qwen3_5_moe_text": _DELTA_NET,
    "qwen3_moe": _MOE | {"num_experts": 8},
    "qwen3_next": _DELTA_NET,
}  # fmt: skip

# Granite 3.1 1B's sizes, in a family that has an MTP module.
GRANITE_SIZED: dict[str, Any] = {
    "model_type": "glm4_moe", "vocab_size": 49155, "hidden_size": 1024, "num_hidden_layers": 24,
    "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 64, "n_routed_experts": 32,
    "num_experts_per_tok": 8, "moe_intermediate_size": 512, "n_shared_experts": 0,
    "first_k_dense_replace": 0,
}  # fmt: skip
DRAFT_LAYERS = 5  # In the DFlash model that drafts for it.
