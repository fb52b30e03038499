"""DeepSeek-V3 and R1: latent attention, and otherwise as GLM-4.5 is built."""

from collections.abc import Callable

from transformers.modeling_rope_utils import yarn_apply_mscale

from model.decoder import Decoder
from model.drafters.mtp import MTP
from model.families import glm4_moe
from model.layers.mla import LatentAttention
from model.loading.loader import Loader


def build(loader: Loader) -> Decoder:
    return glm4_moe.build(loader, _attention)


def find_mtp(loader: Loader) -> Callable[[Decoder], MTP] | None:
    return glm4_moe.find_mtp(loader, _attention)


def _attention(loader: Loader, prefix: str) -> LatentAttention:
    config, bias = loader.config, loader.config.attention_bias
    heads, rank, query_rank = config.num_attention_heads, config.kv_lora_rank, config.q_lora_rank
    plain, rotary, values = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    name = f"{prefix}.q_b_proj" if query_rank else f"{prefix}.q_proj"
    by_head = loader.slices(name, [plain, rotary] * heads, inputs=query_rank)
    queries, query_up = by_head[0::2] + by_head[1::2], None
    if query_rank:
        query_up = loader.norm(f"{prefix}.q_a_layernorm", query_rank), loader.joined(queries)
        queries = loader.slices(f"{prefix}.q_a_proj", [query_rank], bias)
    latent = loader.slices(f"{prefix}.kv_a_proj_with_mqa", [rank + rotary], bias)
    up = loader.weight(f"{prefix}.kv_b_proj", heads * (plain + values), rank)
    parts, (rows, columns) = up.split([plain, values] * heads), loader.block
    whole_blocks = rows == columns and plain % rows == values % rows == 0
    return LatentAttention(
        loader.ops,
        down=loader.joined(queries + latent),
        query_up=query_up,
        norm=loader.norm(f"{prefix}.kv_a_layernorm", rank),
        turn=loader.rope(rotary, paired=config.rope_interleave),
        to_latent=loader.ops.pack_batched([keys.transposed(whole_blocks) for keys in parts[0::2]]),
        from_latent=loader.ops.pack_batched(parts[1::2]),
        out=loader.matrix(f"{prefix}.o_proj", loader.hidden_size, heads * values, bias),
        scale=yarn_apply_mscale(config.rope_parameters, (plain + rotary) ** -0.5),
    )
