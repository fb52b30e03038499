"""A checkpoint's scales for an FP8 KV cache."""

import shutil

import pytest
import torch

from lockstep.ranks.startup.consensus import StartupError
from lockstep.scheduler.request import Request
from tests.support.checkpoints import edit
from tests.support.rig import Rig, prompt

ATTENTION = "model.layers.0.self_attn"
GROWTH = 1024.0  # This takes the values far past FP8's range.


def bits(folder, kv_cache_dtype="fp8"):
    return Rig(folder, kv_cache_dtype=kv_cache_dtype).bits([Request("r", prompt(20), 4)])


def with_large_values(source, folder, **scales):
    """Grow one layer's values, and shrink its output projection so that the model is the same."""

    def change(tensors):
        for part in ("weight", "bias"):
            tensors[f"{ATTENTION}.v_proj.{part}"] *= GROWTH
        tensors[f"{ATTENTION}.o_proj.weight"] /= GROWTH
        tensors.update({f"{ATTENTION}.{name}": scale for name, scale in scales.items()})

    edit(shutil.copytree(source, folder), change)
    return folder


@pytest.mark.parametrize(("name", "shape"), [("v_proj.v_scale", ()), ("v_scale", (1,))])
def test_a_scale_brings_large_values_into_range(glm, tmp_path, name, shape):
    scaled = with_large_values(glm, tmp_path / "scaled", **{name: torch.full(shape, GROWTH)})
    assert bits(scaled) == bits(glm) != bits(with_large_values(glm, tmp_path / "clipped"))
    assert bits(scaled, "auto") == bits(glm, "auto")


def test_a_scale_of_zero_is_refused(glm, tmp_path):
    folder = with_large_values(glm, tmp_path / "zero", k_scale=torch.zeros(1))
    with pytest.raises(StartupError, match=r"k_scale in .* holds the scale 0"):
        bits(folder)
