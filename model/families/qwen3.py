"""Qwen3: Mistral with normalised queries and keys."""

from model.decoder import Decoder
from model.families import llama
from model.families.base import Family
from model.families.mistral import MistralConfig
from model.layers.attention import Attention
from model.loading.loader import Loader


def build(loader: Loader[MistralConfig]) -> Decoder:
    def attention(index: int, prefix: str) -> Attention:
        bias, window = loader.config.attention_bias, loader.config.window(index)
        return loader.attention(prefix, qkv_bias=bias, out_bias=bias, qk_norm=True, window=window)

    return llama.assemble(loader, attention)


FAMILY = Family(MistralConfig, build)
