"""Qwen3.5, dense: Qwen3.5-MoE with an MLP in place of the experts."""

from dataclasses import dataclass
from typing import ClassVar

from lockstep.model.decoder import Decoder
from lockstep.model.drafters.mtp import MTP
from lockstep.model.families import llama, qwen3_5_moe, qwen3_next
from lockstep.model.families.base import Family
from lockstep.model.loading.loader import Loader


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(llama.DenseConfig, qwen3_next.DeltaNetConfig):
    supported_layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "linear_attention")


def build(loader: Loader[Qwen35Config]) -> Decoder:
    in_projection = qwen3_5_moe.in_projection
    return qwen3_next.assemble(loader, in_projection, lambda _, name: llama.mlp(loader, name))


def load_mtp(loader: Loader[Qwen35Config], decoder: Decoder) -> MTP | None:
    return qwen3_next.assemble_mtp(loader, decoder, lambda _, name: llama.mlp(loader, name))


FAMILY = Family(Qwen35Config, build, load_mtp, qwen3_next.ALIASES)
