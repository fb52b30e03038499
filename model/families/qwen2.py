"""Qwen2 and Qwen2.5: Mistral with biases on the queries, keys and values."""

from lockstep.model.decoder import Decoder
from lockstep.model.families import llama
from lockstep.model.families.base import Family
from lockstep.model.families.mistral import MistralConfig
from lockstep.model.layers.attention import Attention
from lockstep.model.loading.loader import Loader


def build(loader: Loader[MistralConfig]) -> Decoder:
    def attention(index: int, prefix: str) -> Attention:
        return loader.attention(prefix, qkv_bias=True, window=loader.config.window(index))

    return llama.assemble(loader, attention)


FAMILY = Family(MistralConfig, build)
