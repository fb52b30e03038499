"""Checkpoints that are quantised as on the hub, and those that must be refused."""

import pytest
import torch
from structlog.testing import capture_logs

from lockstep.model.quantization.formats import FP8
from lockstep.ranks.startup.consensus import StartupError
from lockstep.scheduler.request import Request
from tests.support.checkpoints import assert_agrees
from tests.support.hub import quantised, rewritten, tensors_of
from tests.support.rig import Rig, prompt

REQUESTS = [Request("r", prompt(135), 10)]


@pytest.mark.parametrize(
    ("name", "size", "kernels"),
    [
        *((name, 32, "native") for name in ("granite", "mamba", "glm", "qwen3", "qwen", "qwen35")),
        ("v3", 32, "native"),
        ("v3", 128, "native"),
        ("v3", 32, "torch"),
        ("v4", 32, "native"),
        ("v4", 128, "native"),
    ],
)
def test_a_hub_checkpoint_gives_the_logits_of_its_dequantised_weights(
    request, tmp_path, name, size, kernels
):
    hub, plain = quantised(request.getfixturevalue(name), tmp_path, size)
    rig = Rig(hub, kernels=kernels, speculative="auto")
    assert_agrees(plain, REQUESTS, rig.run(REQUESTS), tolerance=4e-4)
    twin = Rig(plain, kernels=kernels, speculative="auto")
    assert rig.plan.sizes.inputs.speculative_method == twin.plan.sizes.inputs.speculative_method
    # Granite's experts are stored stacked, and stay as they are.
    fraction = 0.95 if name in ("granite", "mamba") else 0.7
    assert rig.plan.breakdown(0).weights < fraction * twin.plan.breakdown(0).weights


def test_whole_blocks_of_v3s_keys_stay_quantised(v3, tmp_path):
    decoder = Rig(quantised(v3, tmp_path, 32)[0]).executor.runner.decoder
    assert decoder.mixers[0].to_latent.format == FP8.with_group_size(32)


EXPERT = "layers.1.ffn.experts.5.w1"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda t: t.pop("layers.0.attn.wq_a.scale"),
            r"no tensor \S*layers.0.attn.wq_a.weight_scale",
        ),
        (lambda t: t.pop(f"{EXPERT}.scale"), f"{EXPERT}.weight is I8"),
        (
            lambda t: t.update({f"{EXPERT}.scale": t[f"{EXPERT}.scale"][:, :1].clone()}),
            rf"{EXPERT}.scale has shape \[32, 1\]",
        ),
        (
            lambda t: t.update({f"{EXPERT}.scale": t[f"{EXPERT}.scale"].float()}),
            f"{EXPERT}.scale is F32",
        ),
        (lambda t: t.update({f"{EXPERT}.weight": torch.ones(32, 64)}), "not quantised alike"),
        (
            lambda t: t.update({"embed.weight": t["embed.weight"].to(torch.float8_e4m3fn)}),
            "embed.weight is F8_E4M3",
        ),
        (
            lambda t: t.update(
                {"layers.1.attn.wo_b.weight": torch.ones(64, 32).to(torch.float8_e5m2)}
            ),
            "wo_b.weight is F8_E5M2",
        ),
        (
            lambda t: t.update({"layers.1.attn.wo_b.bias": torch.ones(64)}),
            "tensor layers.1.attn.wo_b.bias that",
        ),
        (
            lambda t: t.update({"layers.3.attn_norm.weight": torch.ones(64)}),
            "tensor layers.3.attn_norm.weight that",
        ),
    ],
)
def test_a_tensor_is_refused_by_name_before_any_is_loaded(v4, tmp_path, monkeypatch, damage, cause):
    hub, _ = quantised(v4, tmp_path, 32)
    damage(tensors := tensors_of(hub))
    monkeypatch.setattr("lockstep.model.loading.checkpoint.Checkpoint.read", None)
    with pytest.raises(StartupError, match=cause):
        Rig(rewritten(hub, tmp_path / "damaged", tensors))


@pytest.mark.parametrize("row", [[0, 1, 8], [2, 5, 2], [-1, 0, 1]])
def test_a_bad_routing_table_is_refused(v4, tmp_path, row):
    tensors = tensors_of(v4)
    tensors["model.layers.0.ffn.gate.tid2eid"][7] = torch.tensor(row)
    with pytest.raises(StartupError, match="tid2eid must give each token different experts"):
        Rig(rewritten(v4, tmp_path / "damaged", tensors))


def test_another_kind_of_drafter_and_a_vision_tower_are_left_alone(v4, tmp_path):
    tensors = {k: v for k, v in tensors_of(v4).items() if "e_proj" not in k}
    tensors |= {"mtp.0.main_proj.weight": torch.ones(2), "model.visual.pos.weight": torch.ones(2)}
    with capture_logs() as logs:
        rig = Rig(rewritten(v4, tmp_path / "other", tensors), speculative="auto")
    assert rig.plan.sizes.inputs.speculative_method == "lookup"
    assert any("skipping the vision tower's 1 tensors" in record["event"] for record in logs)
