"""In a bf16 model, the C++ kernels multiply integers and FP4 with inputs rounded to int8."""

import pytest
import torch

from lockstep.model.kernels.cpu import ops as cpu_ops
from lockstep.model.quantization.encodings import E4M3_VALUES
from lockstep.model.quantization.formats import FP4, INT4, INT8, HostWeight
from tests.model.kernels.test_cpu import VARIANTS, BuffersOnDemand
from tests.support.operands import normal
from tests.support.weight_formats import FORMATS, random_weight

INTEGER_FORMATS = {name: each for name, each in FORMATS.items() if each.values is not E4M3_VALUES}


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


@pytest.mark.parametrize(
    ("weight_format", "extremes", "scale"),
    [(INT8, [0x80, 0x7F], 1), (INT4, [0x88, 0x77], 1), (FP4, [0xFF, 0x77], 127)],
    ids=["int8", "int4", "FP4"],
)
def test_the_largest_products_do_not_overflow(linear, weight_format, extremes, scale):
    values = torch.tensor(extremes).byte()[:, None].repeat(1, weight_format.value_bytes(256))
    scales = torch.full((2, weight_format.num_groups(256)), scale)
    weight = HostWeight.quantized(values, scales, weight_format)
    x = torch.tensor([127.0, -127.0])[:, None].repeat(8, 256)
    assert linear(x, weight).equal(x @ weight.dequantize().T)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_row_and_no_other(linear, value):
    x = normal(3, 300)
    x[1, 140] = value
    finite = linear(x, random_weight(70, 300, INT8)).isfinite()
    assert finite[0::2].all() and not finite[1].any()
