"""MiMo-V2-Flash: short windows with sinks between layers of full attention, and narrow values."""

from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, ClassVar

from lockstep.model.config import Computed, ConfigSource, check_at_most, check_divides
from lockstep.model.decoder import Decoder
from lockstep.model.families import glm4_moe
from lockstep.model.families.base import Family
from lockstep.model.kernels.types import AttentionConfig, Rotary, RowScale
from lockstep.model.layers.attention import Attention
from lockstep.model.layers.base import Mixer
from lockstep.model.layers.window_attention import WindowAttention
from lockstep.model.loading.loader import Loader

ALIASES = ((r"^model\.mtp\.", "mtp."), (r"\.attention_sink_bias", ".sinks"))
ROTARY_FACTOR = 0.334  # The part of a head that RoPE turns, unless the config has another.


def _rope(layer_type: str, source: ConfigSource) -> Rotary:
    is_given = "partial_rotary_factor" in source["rope_parameters"][layer_type]
    return source.rope(layer_type, None if is_given else int(source.head_dim() * ROTARY_FACTOR))


@dataclass(frozen=True, kw_only=True)
class MiMoV2FlashConfig(glm4_moe.GroupedMoeConfig):
    # transformers does not read the publisher's keys, but takes them to have these values.
    required_values: ClassVar[dict[str, object]] = {
        "attention_bias": False,
        "scoring_func": "sigmoid",
        "rope_theta": 5e6,
        "swa_rope_theta": 1e4,
        "partial_rotary_factor": ROTARY_FACTOR,
        "layernorm_epsilon": 1e-5,
    }
    supported_layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")

    rope: Annotated[Rotary, Computed(partial(_rope, "full_attention"))]
    window_rope: Annotated[Rotary, Computed(partial(_rope, "sliding_attention"))]
    sliding_window: int
    v_head_dim: int
    attention_value_scale: float | None
    n_shared_experts: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_most("v_head_dim", self.v_head_dim, self.head_dim)
        in_windows, heads = 2 * self.num_key_value_heads, self.num_attention_heads
        check_divides("twice num_key_value_heads", in_windows, "num_attention_heads", heads)


def build(loader: Loader[MiMoV2FlashConfig]) -> Decoder:
    return glm4_moe.assemble(loader, partial(_attention, loader))


def _attention(loader: Loader[MiMoV2FlashConfig], index: int, prefix: str) -> Mixer:
    """A layer with a window has twice as many KV heads."""
    config, ops = loader.config, loader.ops
    dim, v_dim, count = config.head_dim, config.v_head_dim, config.num_attention_heads
    slides = config.layer_types[index] == "sliding_attention"
    own, own_kv = shards = loader.shard_heads(count, config.num_key_value_heads * (1 + slides))
    rotary, window = (config.window_rope, config.sliding_window) if slides else (config.rope, 0)
    heads = AttentionConfig(len(own.own), len(own_kv.own), dim, rotary, dim**-0.5, window)

    q = loader.whole(f"{prefix}.q_proj", count * dim).shard(own)
    k = loader.keys_or_values(f"{prefix}.k_proj", shards, dim)
    v = loader.keys_or_values(f"{prefix}.v_proj", shards, v_dim)
    out = loader.out_projection(f"{prefix}.o_proj", count * v_dim, own)
    factor = config.attention_value_scale
    scale = None if factor is None else RowScale(factor)
    if slides:
        qk = [part for each in (q, k) for part in each.rope_last(dim, heads.rotary_dim)]
        rope = loader.rope(rotary, interleaved=False)
        sinks = loader.vector(f"{prefix}.sinks", count, own)
        return WindowAttention(ops, heads, loader.fuse([*qk, v]), rope, sinks, out, v_dim, scale)
    by_head = v.split([v_dim] * heads.num_kv_heads)
    padded = [each._replace(weight=each.weight.output_slice(0, dim)) for each in by_head]
    return Attention(
        ops,
        heads,
        loader.fuse([q, k, *padded]),
        out,
        norms=None,
        cache_scales=loader.cache_scales(prefix),
        value_dim=v_dim,
        value_scale=scale,
    )


FAMILY = Family(MiMoV2FlashConfig, build, aliases=ALIASES)
