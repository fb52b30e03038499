"""Builds a stack whose layers are joined by hyper-connections."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.model.config import ModelConfig, check_at_most
from lockstep.model.kernels.mla_types import HyperConnection
from lockstep.model.layers.stack import MAX_RESIDUALS, HyperConnectedStack, Layer
from lockstep.model.loading.loader import Loader


@dataclass(frozen=True, kw_only=True)
class HyperConnectedConfig(ModelConfig):
    hc_mult: int  # The number of residual streams.
    hc_sinkhorn_iters: int  # With 0, the streams are not mixed.
    hc_eps: float
    hc_magnitude: float = field(default=2.0, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_most("hc_mult", self.hc_mult, MAX_RESIDUALS)


def connected_stack(
    loader: Loader[HyperConnectedConfig],
    layers: dict[str, Layer],
    prefix: str = "model",
    ends_in_mean: bool = False,
) -> HyperConnectedStack:
    """Put a hyper-connection before each mixer, each MLP, and the final norm.

    `layers` maps each layer's tensor prefix to the layer. If the stack `ends_in_mean`, the last
    connection has no tensors, and takes the plain mean of the streams.
    """
    config, n = loader.config, loader.config.hc_mult
    width = n * config.hidden_size

    def connection(*weights: Tensor) -> HyperConnection:
        projection, base, scales = map(loader.ops.pack_floats, weights)
        settings = config.hc_sinkhorn_iters, config.hc_eps, config.hc_magnitude
        return HyperConnection(n, projection, base, scales, *settings)

    def read(name: str, *sizes: int) -> HyperConnection:
        shapes = {"fn": (sum(sizes), width), "base": (sum(sizes),), "scale": (len(sizes),)}
        return connection(*(loader.host_tensor(f"{name}_{k}", *v) for k, v in shapes.items()))

    # A layer's connection has n weights to read the streams, n to write, and n * n to mix them.
    sizes = (n, n, n * n) if config.hc_sinkhorn_iters else (n, n)
    names = (f"{layer}.hc_{part}" for layer in layers for part in ("attn", "ffn"))
    connections = [read(name, *sizes) for name in names]
    if ends_in_mean:
        base = torch.full((n,), 1 / n - config.hc_eps).clamp(min=0).logit()
        connections.append(connection(torch.zeros(n, width), base, torch.zeros(1)))
    else:
        connections.append(read(f"{prefix}.hc_head", n))
    norm = loader.norm(f"{prefix}.norm")
    return HyperConnectedStack(loader.ops, list(layers.values()), norm, connections=connections)
