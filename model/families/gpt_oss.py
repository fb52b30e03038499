"""gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from torch import Tensor

from lockstep.model.config import Key, ModelConfig
from lockstep.model.decoder import Decoder
from lockstep.model.families.base import Family
from lockstep.model.kernels.types import Activation, Routing
from lockstep.model.layers.base import Mixer
from lockstep.model.layers.moe import MoE
from lockstep.model.layers.stack import Layer
from lockstep.model.layers.window_attention import WindowAttention
from lockstep.model.loading.loader import Loader
from lockstep.model.quantization.formats import HostWeight


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(ModelConfig):
    supported_layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")

    num_experts: Annotated[int, Key("num_local_experts")]
    intermediate_size: int
    sliding_window: int
    swiglu_limit: float
    swiglu_alpha: float


def build(loader: Loader[GptOssConfig]) -> Decoder:
    layers = [_layer(loader, index) for index in loader.layer_indices()]
    return Decoder(loader.embedding(), loader.stack(layers), loader.lm_head())


def _layer(loader: Loader[GptOssConfig], index: int) -> Layer:
    config, prefix = loader.config, f"model.layers.{index}"
    window = config.sliding_window if config.layer_types[index] == "sliding_attention" else None
    attention = _attention(loader, f"{prefix}.self_attn", window)
    return loader.layer(prefix, attention, _moe(loader, f"{prefix}.mlp"))


def _attention(loader: Loader[GptOssConfig], prefix: str, window: int | None) -> Mixer:
    config, bias = loader.config, loader.config.attention_bias
    paged = loader.attention(prefix, qkv_bias=bias, out_bias=bias, window=window)
    heads, _ = loader.attention_heads
    paged.sinks = loader.vector(f"{prefix}.sinks", heads.units, heads)
    if not window:
        return paged
    rope = loader.rope(config.rope, interleaved=False)
    parts = paged.heads, paged.qkv, rope, paged.sinks, paged.out
    return WindowAttention(loader.ops, *parts, value_dim=config.head_dim)


def _moe(loader: Loader[GptOssConfig], prefix: str) -> MoE:
    """Read the router and the experts, in which a gate's outputs alternate with an up's."""
    config, count = loader.config, loader.config.num_experts
    dispatcher, routing = loader.place_experts(Routing(config.num_experts_per_tok), count)
    gate_up, down = f"{prefix}.experts.gate_up_proj", f"{prefix}.experts.down_proj"
    gate_up_shape = (count, 2 * config.intermediate_size, config.hidden_size)
    down_shape = (count, config.hidden_size, config.intermediate_size)

    def read(index: int) -> list[HostWeight]:
        expert = dispatcher.placement[index]
        both = loader.stacked_weight(gate_up, gate_up_shape, expert, inputs_first=True)
        return [
            *both.deinterleave(),
            loader.stacked_weight(down, down_shape, expert, inputs_first=True),
        ]

    gate_up_biases = loader.host_tensor(f"{gate_up}_bias", *gate_up_shape[:2])
    down_biases = loader.host_tensor(f"{down}_bias", *down_shape[:2])

    def read_biases(index: int) -> list[Tensor]:
        expert = dispatcher.placement[index]
        return [gate_up_biases[expert, 0::2], gate_up_biases[expert, 1::2], down_biases[expert]]

    activation = Activation(limit=config.swiglu_limit, alpha=config.swiglu_alpha, up_offset=1.0)
    experts = loader.ops.pack_experts(dispatcher.local_shard, read, activation, read_biases)
    router = loader.router(f"{prefix}.router", count, bias=True)
    return MoE(loader.ops, dispatcher, router, routing, experts)


FAMILY = Family(GptOssConfig, build)
