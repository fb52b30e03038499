"""IBM Granite, dense: Llama with Granite's four multipliers."""

from dataclasses import dataclass

from lockstep.model.decoder import Decoder
from lockstep.model.families import granitemoe, llama
from lockstep.model.families.base import Family
from lockstep.model.loading.loader import Loader


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(llama.DenseConfig, granitemoe.GraniteMultipliers):
    pass


def build(loader: Loader[GraniteConfig]) -> Decoder:
    layers = llama.layers(loader, lambda _, prefix: granitemoe.attention(loader, prefix))
    return granitemoe.assemble(loader, layers)


FAMILY = Family(GraniteConfig, build)
