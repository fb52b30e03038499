"""A tiny DFlash checkpoint, and its drafts in plain torch with no cache."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

MASK, BLOCK, TARGET_LAYERS = 400, 20, [1, 0]
LAYERS, HEADS, KV, DIM, MLP_SIZE, THETA, EPS = 2, 4, 2, 16, 48, 5000.0, 1e-6


def build(target, folder, **changes):
    """Write a draft model for the checkpoint in `target`, with `changes` to its config."""
    hidden = json.loads((target / "config.json").read_text())["hidden_size"]
    config = {
        "model_type": "qwen3", "architectures": ["DFlashDraftModel"], "hidden_size": hidden,
        "num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "num_key_value_heads": KV,
        "head_dim": DIM, "intermediate_size": MLP_SIZE, "rope_theta": THETA,
        "rms_norm_eps": EPS, "block_size": BLOCK,
        "dflash_config": {"target_layer_ids": TARGET_LAYERS, "mask_token_id": MASK},
    }  # fmt: skip
    layer = {
        "self_attn.q_proj": (HEADS * DIM, hidden), "self_attn.k_proj": (KV * DIM, hidden),
        "self_attn.v_proj": (KV * DIM, hidden), "self_attn.o_proj": (hidden, HEADS * DIM),
        "self_attn.q_norm": (DIM,), "self_attn.k_norm": (DIM,),
        "mlp.gate_proj": (MLP_SIZE, hidden), "mlp.up_proj": (MLP_SIZE, hidden),
        "mlp.down_proj": (hidden, MLP_SIZE),
        "input_layernorm": (hidden,), "post_attention_layernorm": (hidden,),
    }  # fmt: skip
    shapes = {
        "fc": (hidden, len(TARGET_LAYERS) * hidden),
        "hidden_norm": (hidden,),
        "norm": (hidden,),
    }
    shapes |= {f"layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        tensors[f"{name}.weight"] = 1 + noise / 4 if len(shape) == 1 else noise / shape[1] ** 0.5
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    save_file(tensors, folder / "model.safetensors")
    return folder


@torch.no_grad()
def draft_logits(folder, target, tokens, gamma):
    """Compute the logits of `gamma` drafts after `tokens`.

    `target` is transformers' model. As in a real step, the last token has not been through it.
    """
    weights = {
        k.removesuffix(".weight"): v for k, v in load_file(folder / "model.safetensors").items()
    }

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[name], EPS)

    def heads(x, name):
        return (x @ weights[name].T).unflatten(1, (-1, DIM)).transpose(0, 1)

    def rope(x):
        """Apply RoPE to rows that end at the block's last position."""
        positions = torch.arange(len(tokens) + gamma)[-x.shape[1] :]
        rotation = torch.polar(
            torch.ones(()), positions[:, None] * THETA ** -(torch.arange(0, DIM, 2) / DIM)
        )
        x = torch.complex(*x.chunk(2, -1)) * rotation
        return torch.cat([x.real, x.imag], -1)

    outputs = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    context = norm(
        torch.cat([outputs[n + 1][0] for n in TARGET_LAYERS], 1) @ weights["fc"].T, "hidden_norm"
    )
    x = target.get_input_embeddings().weight[[tokens[-1], *[MASK] * gamma]]
    for layer in (f"layers.{n}." for n in range(LAYERS)):
        block, name = norm(x, layer + "input_layernorm"), layer + "self_attn."
        both = torch.cat([context, block])
        q = rope(norm(heads(block, name + "q_proj"), name + "q_norm"))
        k = rope(norm(heads(both, name + "k_proj"), name + "k_norm"))
        attended = F.scaled_dot_product_attention(
            q, k, heads(both, name + "v_proj"), enable_gqa=True
        )
        x = x + attended.transpose(0, 1).flatten(1) @ weights[name + "o_proj"].T
        y = norm(x, layer + "post_attention_layernorm")
        y = F.silu(y @ weights[layer + "mlp.gate_proj"].T) * (y @ weights[layer + "mlp.up_proj"].T)
        x = x + y @ weights[layer + "mlp.down_proj"].T
    return target.lm_head(norm(x, "norm"))[1:]
