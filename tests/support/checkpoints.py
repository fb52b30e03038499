"""Tiny random checkpoints, built by transformers, and transformers as the reference for them."""

import json
import re
import shutil
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    Mistral4ForCausalLM,
    PreTrainedTokenizerFast,
)
from transformers.modeling_layers import MtpLayer
from transformers.models.glm5_next import modeling_glm5_next as glm5_next

from lockstep.model.loading.config import read_config

VOCAB = 515  # No rank count from 2 to 4 divides it.
LAYERS = 3
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
# With embeddings this large, the last token alone decides about half of the next tokens, so an MTP
# module with random weights can predict them.
MTP_EMBEDDING_STD = 16.0


def without(fields, pattern):
    return {key: value for key, value in fields.items() if not re.search(pattern, key)}


COMMON = {
    "vocab_size": VOCAB, "hidden_size": 64, "num_hidden_layers": LAYERS, "num_attention_heads": 4,
    "num_key_value_heads": 2, "num_experts_per_tok": 3, "max_position_embeddings": 4096,
    "bos_token_id": 0, "eos_token_id": 0,
}  # fmt: skip
GRANITE = {
    "intermediate_size": 40, "num_local_experts": 7, "tie_word_embeddings": True,
    "embedding_multiplier": 2.0, "residual_multiplier": 0.7, "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
}  # fmt: skip
LAYER_TYPES = ["linear_attention", "linear_attention", "full_attention"]
DELTA_NET = {
    "head_dim": 32, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 48,
    "num_experts": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 16, "linear_value_head_dim": 24, "layer_types": LAYER_TYPES,
}  # fmt: skip
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512}
FAMILIES = {
    "qwen3_moe": {
        "head_dim": 32, "intermediate_size": 96, "moe_intermediate_size": 32, "num_experts": 8,
        "mlp_only_layers": [1], "rope_parameters": YARN | {"rope_theta": 1e4},
    },
    "deepseek_v3": {
        "intermediate_size": 96, "moe_intermediate_size": 32, "n_routed_experts": 8, "n_group": 4,
        "topk_group": 2, "first_k_dense_replace": 1, "num_key_value_heads": 4, "q_lora_rank": 48,
        "kv_lora_rank": 40, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 32,
        "rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 0.7, "mscale_all_dim": 1.0},
    },
    "deepseek_v4": {
        "num_key_value_heads": 1, "head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 48,
        "o_groups": 2, "o_lora_rank": 16, "moe_intermediate_size": 32, "n_routed_experts": 8,
        "swiglu_limit": 3.0, "index_n_heads": 16, "index_head_dim": 16, "index_topk": 12,
        "compress_ratios": [0, 4, 128], "num_hash_layers": 1, "rope_parameters": YARN,
    },
    "granitemoe": GRANITE,
    "granitemoehybrid": GRANITE | {
        "shared_intermediate_size": 48, "layer_types": LAYER_TYPES, "mamba_n_heads": 4,
        "mamba_n_groups": 2, "mamba_d_state": 12, "mamba_chunk_size": 16, "mamba_proj_bias": True,
        "position_embedding_type": "nope",
    },
    "qwen3_next": DELTA_NET | {
        "intermediate_size": 96, "mlp_only_layers": [1], "norm_topk_prob": False,
    },
    "qwen3_5_moe_text": DELTA_NET | {
        "mtp_num_hidden_layers": 1, "attention_bias": True,
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1], "mrope_interleaved": True,
        },
    },
    "glm4_moe": {
        "intermediate_size": 96, "moe_intermediate_size": 32, "n_routed_experts": 8, "n_group": 4,
        "topk_group": 2, "n_shared_experts": 1, "first_k_dense_replace": 1, "head_dim": 32,
        "routed_scaling_factor": 2.5, "attention_bias": True, "use_qk_norm": True,
        "num_mtp_layers": 1,
    },
}  # fmt: skip
DENSE = {"intermediate_size": 500}  # That makes four slices, of which the last is padded.
# The norms of the latents do not follow this epsilon.
LATENT = FAMILIES["deepseek_v3"] | {"rms_norm_eps": 0.01, "num_mtp_layers": 1}
INDEXED = LATENT | {
    "index_n_heads": 24, "index_head_dim": 20, "index_topk": 12,
    "mtp_layer_types": ["indexed_attention"], "mtp_mlp_layer_types": ["sparse"],
}  # fmt: skip
SHARED_INDEX = INDEXED | {"indexer_types": ["full", "shared", "full"]}
DELTA_ATTENTION = {"linear_num_heads": 4, "linear_head_dim": 20}
WINDOWS = {"sliding_window": 11, "use_sliding_window": True, "max_window_layers": 1}
# These have no fixture of their own, and are built by `tiny_of`.
MORE_FAMILIES = {
    "llama": DENSE | {
        "attention_bias": True, "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0,
            "high_freq_factor": 4.0, "original_max_position_embeddings": 64,
        },
    },
    "mistral": DENSE | {"sliding_window": 11, "head_dim": 32},
    "qwen2": DENSE | WINDOWS,
    "qwen3": DENSE | WINDOWS | {"head_dim": 32},
    "qwen3_5_text": without(FAMILIES["qwen3_5_moe_text"], "expert|moe") | DENSE,
    "granite": without(GRANITE, "expert") | DENSE,
    "mixtral": {"intermediate_size": 32, "num_local_experts": 6, "sliding_window": 11},
    "minimax_m2": {
        "intermediate_size": 32, "num_local_experts": 6, "head_dim": 32, "rotary_dim": 16,
    },
    "gpt_oss": {
        "intermediate_size": 40, "num_local_experts": 6, "head_dim": 32, "sliding_window": 11,
        "swiglu_limit": 2.0, "rope_parameters": YARN | {"rope_theta": 1e4, "truncate": False},
    },
    "glm4_moe_lite": LATENT | {"mtp_mlp_layer_types": ["sparse"]},
    "deepseek_v32": INDEXED,
    "glm_moe_dsa": SHARED_INDEX,
    "glm5_next_text": without(INDEXED, "rope|mtp") | DELTA_ATTENTION | {
        "layer_types": ["linear_attention", "indexed_attention", "indexed_attention"],
        "mlp_layer_types": ["dense", "sparse", "sparse"], "index_kpool": 4, "swiglu_limit": 3.0,
        "indexer_types": ["shared", "full", "shared"], "hc_mult": 3, "pad_token_id": None,
    },
    "hy_v3": {
        "intermediate_size": 96, "moe_intermediate_size": 32, "num_experts": 8, "head_dim": 32,
        "num_mtp_layers": 1, "mtp_mlp_layer_types": ["sparse"],
    },
    "hy_v4": without(SHARED_INDEX, "mtp") | {
        "swiglu_limit": 3.0, "hc_mult": 3, "hc_magnitude": 1.5, "hc_eps": 0.01,
        "pad_token_id": None,
    },
    "kimi_linear": without(LATENT, "rope_p|mtp|routed") | DELTA_ATTENTION | {
        "layer_types": LAYER_TYPES, "num_local_experts": 8, "q_lora_rank": None,
        "pad_token_id": None,
    },
    "mimo_v2_flash": {
        "intermediate_size": 96, "moe_intermediate_size": 32, "n_routed_experts": 8,
        "num_attention_heads": 8, "head_dim": 48, "v_head_dim": 32, "sliding_window": 11,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    },
    "mistral4": without(LATENT, "group|mtp") | {
        "rope_parameters": YARN | {
            "rope_theta": 1e4, "original_max_position_embeddings": 16, "factor": 256.0,
            "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3,
        },
    },
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "moe"],
        "num_hidden_layers": 5, "head_dim": 32, "intermediate_size": 72, "n_routed_experts": 8,
        "moe_intermediate_size": 72, "moe_shared_expert_intermediate_size": 48,
        "moe_latent_size": 32, "routed_scaling_factor": 2.5, "mamba_num_heads": 4,
        "mamba_head_dim": 24, "n_groups": 2, "ssm_state_size": 12, "chunk_size": 16,
    },
}  # fmt: skip
FAMILIES |= MORE_FAMILIES
MTP_LAYER = f"model.layers.{LAYERS}"
GLM_MTP = {
    "mtp_block": MTP_LAYER,
    "enorm": f"{MTP_LAYER}.enorm",
    "hnorm": f"{MTP_LAYER}.hnorm",
    "eh_proj": f"{MTP_LAYER}.eh_proj",
    "post_norm": f"{MTP_LAYER}.shared_head.norm",
}
QWEN_MTP = {
    "mtp_block": "mtp.layers.0",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "post_norm": "mtp.norm",
}
# For each family, the hub's names for the parts of transformers' MTP layer.
MTP_NAMES = {
    "glm4_moe": GLM_MTP,
    "deepseek_v3": GLM_MTP,
    "glm4_moe_lite": GLM_MTP,
    "deepseek_v32": GLM_MTP,
    "glm_moe_dsa": GLM_MTP,
    "hy_v3": GLM_MTP,
    "qwen3_next": QWEN_MTP,
    "qwen3_5_text": QWEN_MTP,
    "qwen3_5_moe_text": QWEN_MTP,
}


class Glm5NextCausalLM(glm5_next.Glm5NextPreTrainedModel):
    """transformers has this language model's head only beside a vision tower."""

    config: glm5_next.Glm5NextTextConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = glm5_next.Glm5NextTextModel(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, **options):
        hidden = self.model(input_ids, **options).last_hidden_state
        return SimpleNamespace(logits=self.lm_head(hidden))


def model_class(config):
    own = {"glm5_next_text": Glm5NextCausalLM, "mistral4": Mistral4ForCausalLM}
    return own.get(config.model_type) or MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def config_of(model_type, **fields):
    """Return the typed config for a config.json with these fields."""
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"model_type": model_type} | fields))
        return read_config(Path(folder), 1)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def build(family, folder, seed=0, **changes):
    """Write a tiny checkpoint of that family, with `changes` to its config.

    A family that has an MTP module is saved with one, in a single file. The others are sharded.
    """
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **deepcopy(COMMON | FAMILIES[family] | changes))
    model = model_class(config)._from_config(config, **EAGER)
    _randomize(model)
    if family in MTP_NAMES:
        model.get_input_embeddings().weight.normal_(0.0, MTP_EMBEDDING_STD)
        model.save_pretrained(folder)
        edit(folder, lambda tensors: tensors.update(_mtp_tensors(_with_mtp(model))))
    elif family == "deepseek_v4":
        model.get_input_embeddings().weight.normal_(0.0, MTP_EMBEDDING_STD)
        model.save_pretrained(folder)
        edit(folder, _add_v4_mtp)
    else:
        model.save_pretrained(folder, max_shard_size="300KB")
    save_tokenizer(folder)
    return folder


def edit(folder, change):
    """Let `change` modify the dict of tensors of a checkpoint that is in a single file."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    path.unlink()
    save_file(tensors, path, metadata={"format": "pt"})


def oracle(folder):
    """Load the checkpoint with transformers, in float32."""
    kind = model_class(AutoConfig.from_pretrained(folder))
    return _with_mtp(kind.from_pretrained(folder, **EAGER, use_kernels=False).eval())


def _with_mtp(model):
    """Tell transformers where the MTP module is, which it knows only for published GLM models."""
    if MTP_NAMES.get(model.config.model_type) is QWEN_MTP:
        model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    else:
        model._keys_to_ignore_on_load_unexpected = [re.escape(MTP_LAYER + ".")]
    return model


@torch.no_grad()
def oracle_logits(model, prompt, tokens):
    """Return the logits from which each of `tokens` would be sampled."""
    return model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :]


def assert_agrees(folder, requests, answers, tolerance):
    """Check each answer's logits and greedy tokens against transformers."""
    model = oracle(folder)
    for request in requests:
        answer = answers[request.id]
        wanted = oracle_logits(model, request.prompt, answer.tokens)
        torch.testing.assert_close(torch.stack(answer.logits), wanted, atol=tolerance, rtol=0)
        assert answer.tokens == wanted.argmax(1).tolist()


def save_tokenizer(folder, markers=()):
    """Write a tokenizer: 0 ends a turn, 1 starts one, bytes follow, and the last ids are unused."""
    pieces = ["<|end|>", "<|turn|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += markers
    pieces += [f"w{index}" for index in range(len(pieces), VOCAB - 8)]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(pieces[:2])
    core.add_tokens(list(markers))
    template = (
        "{% if messages[0].role == 'assistant' %}{{ raise_exception('the user speaks first') }}"
        "{% endif %}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )
    PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=pieces[0], chat_template=template
    ).save_pretrained(folder)


def _randomize(module):
    """Leave no tensor at a neutral default, where ignoring it would go unnoticed."""
    for name, tensor in module.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 8).topk(tensor.shape[1]).indices)
        elif name.endswith("A_log"):  # Slow decay, so that a wrong state is not soon forgotten.
            tensor.uniform_(0.1, 1.0).log_()
        elif name.endswith("dt_bias"):
            tensor.uniform_(-3.0, -1.0)
        elif tensor.ndim == 1:
            tensor.add_(0.1 * torch.randn_like(tensor))
        elif tensor.shape[1] == DENSE["intermediate_size"]:  # So that it drowns no other layer.
            tensor.normal_(0.0, 0.05)
        else:
            tensor.normal_(0.0, 0.2)


def _mtp_tensors(model):
    """Make an MTP module whose drafts are often accepted and often rejected, with hub names."""
    decoder, hidden_size = model.model, model.config.hidden_size
    mtp = MtpLayer(model.config.get_mtp_config(), type(decoder.layers[-1]), type(decoder.norm), 0)
    _randomize(mtp)
    mtp.eh_proj.weight[:, :hidden_size] += MTP_EMBEDDING_STD * torch.eye(hidden_size)
    mtp.post_norm.weight.copy_(decoder.norm.weight)
    tensors, names = {}, MTP_NAMES[model.config.model_type]
    for name, tensor in mtp.state_dict().items():
        part, rest = name.split(".", 1)
        if not rest.startswith("mlp.experts."):
            tensors[f"{names[part]}.{rest}"] = tensor.clone()
            continue
        projections = ["gate_proj", "up_proj"] if rest.endswith("gate_up_proj") else ["down_proj"]
        for expert, fused in enumerate(tensor):
            for projection, weight in zip(projections, fused.chunk(len(projections)), strict=True):
                stored = f"{names[part]}.mlp.experts.{expert}.{projection}.weight"
                tensors[stored] = weight.clone()
    return tensors


def _add_v4_mtp(tensors):
    """Add an MTP module with attention like the first layer's, and experts like the second's."""
    hidden_size = tensors["model.norm.weight"].shape[0]
    for name, tensor in list(tensors.items()):
        if re.match(r"model\.layers\.(0\.(?!ffn\.)|1\.ffn\.)|model\.hc_head\.", name):
            name = re.sub(r"^model\.(layers\.\d|hc_head)", "mtp.0", name)
            name = name.replace(".attn.norm.", ".attn.kv_norm.")
            name = re.sub(r"hc_(fn|base|scale)$", r"hc_head_\1", name)
            tensors[name] = tensor + 0.05 * torch.randn_like(tensor)
    for name in ("enorm", "hnorm"):
        tensors[f"mtp.0.{name}.weight"] = 1 + 0.1 * torch.randn(hidden_size)
    tensors["mtp.0.norm.weight"] = tensors["model.norm.weight"].clone()
    tensors["mtp.0.h_proj.weight"] = 0.2 * torch.randn(hidden_size, hidden_size)
    tensors["mtp.0.e_proj.weight"] = 0.2 * torch.randn(hidden_size, hidden_size) + 16 * torch.eye(
        hidden_size
    )


def tensors_of(folder):
    """Return a checkpoint's tensors, by their names in its files."""
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: each.clone() for file in files for name, each in load_file(file).items()}


def retrained(source, folder, seed=0):
    """Copy a checkpoint into one file, with all its floats moved a little, as by training."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    generator, tensors = torch.Generator().manual_seed(seed), tensors_of(source)
    for tensor in filter(torch.is_floating_point, tensors.values()):
        tensor += 0.02 * torch.randn(tensor.shape, generator=generator)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
