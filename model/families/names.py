"""What checkpoints call tensors, where that is not what the families ask for.

Each pattern is replaced in turn, in every stored name.
"""

GRANITE = (
    (r"block_sparse_moe\.input_linear\.weight$", "block_sparse_moe.experts.gate_up_proj"),
    (r"block_sparse_moe\.output_linear\.weight$", "block_sparse_moe.experts.down_proj"),
    (r"router\.layer\.", "router."),
)

# On the hub, the decoder stands beside a vision tower.
QWEN3_5 = ((r"^model\.language_model\.", "model."),)

# From the hub's names, and from the mixture of those and its own that transformers saves.
DEEPSEEK_V4 = (
    (r"^(?=(layers|norm)\.|hc_head_)", "model."),
    (r"^(model\.)?embed\.", "model.embed_tokens."),
    (r"^head\.", "lm_head."),
    (r"\.hc_head\.hc_", ".hc_head_"),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
)
