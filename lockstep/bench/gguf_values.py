"""Turns a GGUF of GraniteMoE into a checkpoint of the same values, which Lockstep can score."""

import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from lockstep.bench.client import BenchError
from lockstep.model.loading.checkpoint import SINGLE_FILE
from lockstep.model.loading.config import choose_dtype, read_config

FAMILY = "granitemoe"
# The checkpoint's names by the GGUF's, outside the layers and inside them.
MODEL_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_gate_exps": "block_sparse_moe.input_linear",
    "ffn_up_exps": "block_sparse_moe.input_linear",
    "ffn_down_exps": "block_sparse_moe.output_linear",
}
GGUF_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.weight")


def read_gguf(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor's name and its values, as the `gguf` library dequantises them."""
    import gguf

    for tensor in gguf.GGUFReader(path).tensors:
        yield tensor.name, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def write_checkpoint(tensors: Iterable[tuple[str, Tensor]], source: Path, folder: Path) -> None:
    """Write a GGUF's tensors to `folder`, with the config, tokenizer and dtype of `source`."""
    config = read_config(source, 1)
    dtype = choose_dtype("auto", config)
    renamed: dict[str, Tensor] = {}
    for gguf_name, values in tensors:
        name, kind = _checkpoint_name(gguf_name)
        weight = values.to(dtype)
        if kind in ("attn_q", "attn_k"):
            # A GGUF's RoPE rotates adjacent pairs, and a checkpoint's the two halves of a head.
            pairs = weight.unflatten(0, (-1, config.head_dim // 2, 2))
            weight = pairs.transpose(1, 2).flatten(0, 2)
        if name in renamed:  # Each expert's gate and up projections are stacked, in that order.
            halves = (renamed[name], weight) if kind == "ffn_up_exps" else (weight, renamed[name])
            weight = torch.cat(halves, dim=1)
        renamed[name] = weight
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(renamed, folder / SINGLE_FILE, {"format": "pt"})


def _checkpoint_name(gguf_name: str) -> tuple[str, str]:
    """Return the tensor's name in a checkpoint, and the GGUF's word for its kind."""
    if match := GGUF_NAME.fullmatch(gguf_name):
        layer, kind = match.groups()
        if layer is None and kind in MODEL_NAMES:
            return f"{MODEL_NAMES[kind]}.weight", kind
        if layer is not None and kind in LAYER_NAMES:
            return f"model.layers.{layer}.{LAYER_NAMES[kind]}.weight", kind
    raise BenchError(f"the GGUF has a tensor {gguf_name}, which a {FAMILY} model has not")
