"""Weights that are quantised to int8 as they load."""

import pytest
import torch

from model.quantization.formats import INT8, HostWeight
from scheduler.request import Request
from tests.support.checkpoints import oracle, oracle_logits
from tests.support.operands import normal
from tests.support.rig import Rig, alone, prompt, varied, workload


def test_each_value_is_within_half_a_step_of_its_own_groups_scale():
    values = normal(5, 300) * torch.tensor([1e-3] * 128 + [50] * 128 + [1] * 44)
    values[2] = 0
    errors = (HostWeight.plain(values).to_int8().dequantize() - values).abs()
    for part in (slice(0, 128), slice(128, 256), slice(256, 300)):
        assert (errors[:, part] <= values[:, part].abs().amax(1, keepdim=True) / 253.9).all()


def test_int8_stays_near_the_weights_as_stored(tiny):
    rig = Rig(tiny, quantization="int8")
    answer = rig.run([Request("r", prompt(30), 30)])["r"]
    wanted = oracle_logits(oracle(tiny), prompt(30), answer.tokens)
    errors = (torch.stack(answer.logits) - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert 1e-4 < errors.median() < 0.06
    decoder = rig.executor.runner.decoder
    assert decoder.lm_head.weight.format == decoder.moes[0].experts.down.format == INT8
    assert not decoder.moes[0].router.format.quantized


@pytest.mark.parametrize("name", ["granite", "glm", "qwen", "v4"])
def test_int8_gives_the_same_bits_however_it_is_run(request, name):
    folder = request.getfixturevalue(name)
    rig = varied(folder, "bfloat16", "everything", quantization="int8", threads=3)
    assert rig.bits(workload()) == alone(str(folder), "bfloat16", quantization="int8")
