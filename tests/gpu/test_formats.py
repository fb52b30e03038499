"""Whole models on one GPU, with quantised weights or an FP8 KV cache."""

import pytest
import torch

from lockstep.scheduler.request import Request
from tests.gpu.gpus import DEVICE, needs_device
from tests.support.checkpoints import assert_agrees, build
from tests.support.hub import quantised
from tests.support.rig import Rig, alone, prompt, varied, workload

pytestmark = needs_device

REQUESTS = [Request("r", prompt(135), 10)]
ROUNDED = [
    ("glm4_moe", "quantization", "int8"),
    ("glm4_moe", "quantization", "int4"),
    ("qwen3_next", "quantization", "int4"),
    ("llama", "quantization", "int4"),
    ("glm4_moe", "kv_cache_dtype", "fp8"),
    ("deepseek_v32", "kv_cache_dtype", "fp8"),
    ("deepseek_v4", "kv_cache_dtype", "fp8"),
]


@pytest.mark.parametrize("name", ["v3", "v4"])
def test_fp8_and_fp4_give_the_logits_of_their_dequantised_form(request, name, tmp_path):
    hub, plain = quantised(request.getfixturevalue(name), tmp_path, 32)
    assert_agrees(plain, REQUESTS, Rig(hub, device=DEVICE).run(REQUESTS), tolerance=1e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_mixed_compressed_tensors_give_the_logits_of_their_dequantised_form(tmp_path):
    pytest.importorskip("compressed_tensors")
    from tests.model.quantization.test_compressed_tensors import MIXED, compressed

    source = build("deepseek_v3", tmp_path / "v3", kv_lora_rank=48)
    packed, plain = compressed(source, tmp_path, MIXED)
    assert_agrees(plain, REQUESTS, Rig(packed, device=DEVICE).run(REQUESTS), tolerance=1e-3)


@pytest.mark.parametrize(("family", "option", "value"), ROUNDED)
def test_rounding_gives_the_logits_that_it_does_in_plain_torch(tiny_of, family, option, value):
    requests = [Request(str(seed), prompt(20, seed), 1) for seed in range(9)]

    def logits(**options):
        answers = Rig(tiny_of(family), **options).run(requests)
        return torch.stack([answers[request.id].logits[0] for request in requests])

    found = logits(device=DEVICE, **{option: value})
    wanted, unrounded = logits(kernels="torch", **{option: value}), logits(kernels="torch")
    # A value near a tie may round the other way, so this is a share of all rounding's effect.
    assert (found - wanted).norm(dim=1).median() < 0.5 * (unrounded - wanted).norm(dim=1).median()


@pytest.mark.parametrize(("family", "option", "value"), ROUNDED)
def test_rounding_gives_the_same_bits_however_it_is_run(tiny_of, family, option, value):
    folder, options = str(tiny_of(family)), {"device": DEVICE, option: value}
    rig = varied(folder, "bfloat16", "everything", **options)
    assert rig.bits(workload()) == alone(folder, "bfloat16", enforce_eager=True, **options)
