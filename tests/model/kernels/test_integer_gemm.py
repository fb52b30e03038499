"""In a bf16 model, the C++ kernels multiply integer weights with inputs rounded to int8."""

import pytest
import torch

from model.kernels.cpu import ops as cpu_ops
from model.quantization.encodings import INTEGER_VALUES
from model.quantization.formats import INT8, HostWeight
from tests.model.kernels.test_cpu import VARIANTS, BuffersOnDemand
from tests.support.operands import normal
from tests.support.weight_formats import FORMATS, random_weight

INTEGER_FORMATS = {
    name: each for name, each in FORMATS.items() if each.values in INTEGER_VALUES.values()
}


@pytest.fixture(params=VARIANTS)
def linear(request):
    """A GEMM that also checks that VNNI, where the processor has it, changes no bit."""
    ops = cpu_ops.CpuKernels(torch.bfloat16, request.param, threads=2)
    ops._scratch.buffers = BuffersOnDemand()

    def run(x, weight):
        packed, results = ops.pack(weight), []
        for allowed in (False, True):
            ops._extension.allow_vnni(allowed)
            results.append(ops.linear(x.bfloat16(), packed).clone())
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
        return results[0]

    return run


def rounded_to_int8(x, group_size):
    groups = torch.nn.functional.pad(x, (0, -x.shape[1] % group_size)).unflatten(
        1, (-1, group_size)
    )
    largest = groups.abs().amax(2, keepdim=True)
    codes = (groups * torch.full_like(largest, 127).div(largest)).round().nan_to_num()
    return (codes.double() * largest / 127).flatten(1)[:, : x.shape[1]]


@pytest.mark.parametrize("weight_format", INTEGER_FORMATS.values(), ids=INTEGER_FORMATS)
@pytest.mark.parametrize("in_features", [6, 300])
def test_the_result_is_that_of_the_rounded_inputs(linear, weight_format, in_features):
    x = (normal(23, in_features) * normal(23, in_features, seed=1).exp()).bfloat16().float()
    x[3] = 0
    weight = random_weight(70, in_features, weight_format)
    expected = (
        rounded_to_int8(x, min(weight_format.group_size or 64, 64)) @ weight.dequantize().double().T
    )
    whole = linear(x, weight)
    assert (whole - expected).abs().max() < 1e-6 * expected.abs().max()
    assert linear(x[7:8], weight).equal(whole[7:8])


def test_the_largest_products_do_not_overflow(linear):
    values = torch.tensor([-128, 127], dtype=torch.int8)[:, None].repeat(1, 256)
    weight = HostWeight.quantized(values, torch.ones(2, 2), INT8)
    x = torch.tensor([127.0, -127.0])[:, None].repeat(1, 256)
    assert linear(x, weight).equal(x @ values.float().T)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_row_and_no_other(linear, value):
    x = normal(3, 300)
    x[1, 140] = value
    finite = linear(x, random_weight(70, 300, INT8)).isfinite()
    assert finite[0::2].all() and not finite[1].any()
