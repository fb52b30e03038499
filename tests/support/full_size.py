"""The sizes of published models, as configs. Other keys take transformers' defaults."""

QWEN3_30B = {
    "model_type": "qwen3_moe", "dtype": "bfloat16", "vocab_size": 151936, "hidden_size": 2048,
    "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    "norm_topk_prob": True, "max_position_embeddings": 40960,
}  # fmt: skip
DEEPSEEK_R1 = {
    "model_type": "deepseek_v3", "dtype": "bfloat16", "vocab_size": 129280, "hidden_size": 7168,
    "num_hidden_layers": 61, "first_k_dense_replace": 3, "intermediate_size": 18432,
    "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512, "n_routed_experts": 256,
    "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "num_nextn_predict_layers": 1,
    "max_position_embeddings": 163840,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}  # fmt: skip
DEEPSEEK_V32 = DEEPSEEK_R1 | {
    "model_type": "deepseek_v32", "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048,
}  # fmt: skip
