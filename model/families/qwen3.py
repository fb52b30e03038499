"""Qwen3: Mistral with normalised queries and keys."""

from lockstep.model.decoder import Decoder
from lockstep.model.families import llama
from lockstep.model.families.base import Family
from lockstep.model.families.mistral import MistralConfig
from lockstep.model.layers.attention import Attention
from lockstep.model.loading.loader import Loader


def build(loader: Loader[MistralConfig]) -> Decoder:
    def attention(index: int, prefix: str) -> Attention:
        bias, window = loader.config.attention_bias, loader.config.window(index)
        return loader.attention(prefix, qkv_bias=bias, out_bias=bias, qk_norm=True, window=window)

    return llama.assemble(loader, attention)


FAMILY = Family(MistralConfig, build)
