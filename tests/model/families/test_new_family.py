"""A new family takes one definition and one entry in FAMILIES. Mixtral is the example."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import pytest

from model.config import Key, ModelConfig
from model.decoder import Decoder
from model.families import FAMILIES
from model.families.base import Family
from model.kernels.types import Routing
from ranks.startup.consensus import StartupError
from scheduler.request import Request
from tests.support import checkpoints
from tests.support.rig import Rig, prompt


@dataclass(frozen=True, kw_only=True)
class MixtralConfig(ModelConfig):
    required_values: ClassVar[dict[str, object]] = {"sliding_window": None}

    num_experts: Annotated[int, Key("num_local_experts")]
    intermediate_size: int


def build(loader):
    config, layers = loader.config, []
    routing = Routing(config.num_experts_per_tok)
    for index in loader.layer_indices():
        prefix = f"model.layers.{index}"
        attention = loader.attention(f"{prefix}.self_attn")
        moe = loader.moe(f"{prefix}.mlp", routing, config.num_experts, config.intermediate_size)
        layers.append(loader.layer(prefix, attention, moe))
    return Decoder(loader.embedding(), loader.stack(layers), loader.lm_head())


ALIASES = (
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
)


def test_a_family_is_served_once_it_is_registered(tmp_path, monkeypatch):
    sizes = {"intermediate_size": 32, "num_local_experts": 6}
    monkeypatch.setitem(checkpoints.FAMILIES, "mixtral", sizes)
    folder = checkpoints.build("mixtral", tmp_path)
    with pytest.raises(StartupError, match="'mixtral' is not supported"):
        Rig(folder)

    monkeypatch.setitem(FAMILIES, "mixtral", Family(MixtralConfig, build, aliases=ALIASES))
    requests = [Request("r", prompt(30), 10)]
    checkpoints.assert_agrees(folder, requests, Rig(folder).run(requests), tolerance=2e-4)

    checkpoints.edit_config(folder, sliding_window=16)
    with pytest.raises(StartupError, match="sliding_window 16"):
        Rig(folder)
