"""Weights that are quantised to int8 or int4 as they load."""

import pytest
import torch

from lockstep.model.quantization.formats import INT8, HostWeight
from lockstep.model.quantization.rounding import ON_LOAD_FORMATS, quantize
from lockstep.scheduler.request import Request
from tests.support.checkpoints import oracle, oracle_logits
from tests.support.operands import normal
from tests.support.rig import Rig, alone, prompt, varied, workload


def test_each_value_is_within_half_a_step_of_its_own_groups_scale():
    values = normal(5, 300) * torch.tensor([1e-3] * 128 + [50] * 128 + [1] * 44)
    values[2] = 0
    errors = (quantize(HostWeight.plain(values), INT8).dequantize() - values).abs()
    for part in (slice(0, 128), slice(128, 256), slice(256, 300)):
        assert (errors[:, part] <= values[:, part].abs().amax(1, keepdim=True) / 253.9).all()


def test_int4_has_less_error_than_scaling_each_group_by_its_largest_value():
    values = normal(64, 320) * normal(64, 10, seed=1).exp().repeat_interleave(32, 1)
    values[2] = 0
    found = quantize(HostWeight.plain(values), ON_LOAD_FORMATS["int4"]).dequantize()
    groups = values.view(-1, 32)
    steps = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = ((groups / steps).round().clamp(-8, 7) * steps).nan_to_num().view_as(values)
    assert (found - values).square().sum() < 0.93 * (plain - values).square().sum()
    assert not found[2].any()


def test_int4_leaves_the_head_keys_and_values_in_8_bits_and_stays_near_the_weights(glm):
    rig = Rig(glm, quantization="int4", dtype="bfloat16")
    answer = rig.run([Request("r", prompt(30), 30)])["r"]
    wanted = oracle_logits(oracle(glm), prompt(30), answer.tokens)
    errors = (torch.stack(answer.logits) - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert 0.02 < errors.median() < 0.2
    decoder = rig.executor.runner.decoder
    qkv = decoder.mixers[0].qkv
    assert decoder.lm_head.weight.format == qkv.next_part.format == INT8
    assert decoder.moes[0].experts.down.format == qkv.format == ON_LOAD_FORMATS["int4"]


def test_int8_stays_near_the_weights_as_stored(tiny):
    rig = Rig(tiny, quantization="int8")
    answer = rig.run([Request("r", prompt(30), 30)])["r"]
    wanted = oracle_logits(oracle(tiny), prompt(30), answer.tokens)
    errors = (torch.stack(answer.logits) - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert 1e-4 < errors.median() < 0.06
    decoder = rig.executor.runner.decoder
    assert decoder.lm_head.weight.format == decoder.moes[0].experts.down.format == INT8
    assert not decoder.moes[0].router.format.quantized


@pytest.mark.parametrize(
    ("name", "quantization"),
    [("granite", "int8"), ("glm", "int4"), ("qwen", "int8"), ("v4", "int8"), ("v3", "int4")],
)
def test_they_give_the_same_bits_however_they_are_run(request, name, quantization):
    folder = request.getfixturevalue(name)
    rig = varied(folder, "bfloat16", "everything", quantization=quantization, threads=3)
    assert rig.bits(workload()) == alone(str(folder), "bfloat16", quantization=quantization)
