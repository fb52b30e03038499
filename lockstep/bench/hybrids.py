"""Hybrids with a published model's widths, fewer layers and experts, and random weights."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CONFIGS: dict[str, dict[str, Any]] = {
    # Qwen3-Next-80B-A3B, whose widths are the config's defaults.
    "qwen3_next": {"num_hidden_layers": 8, "num_experts": 32},
    # Granite-4.0-H-Tiny.
    "granitemoehybrid": {
        "vocab_size": 100352, "hidden_size": 1536, "num_hidden_layers": 10,
        "num_attention_heads": 12, "num_key_value_heads": 4, "num_local_experts": 32,
        "num_experts_per_tok": 6, "intermediate_size": 512,
        "mamba_n_heads": 48, "mamba_d_state": 128,
        "layer_types": [*["linear_attention"] * 5, "full_attention", *["linear_attention"] * 4],
        "tie_word_embeddings": True, "max_position_embeddings": 32768,
    },
}  # fmt: skip


def write_random(family: str, folder: Path) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **CONFIGS[family], eos_token_id=0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    pieces = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += (f"w{index}" for index in range(len(pieces), config.vocab_size))
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token=pieces[0]).save_pretrained(folder)
