"""Each Triton kernel against the reference, and the two GEMM shapes against each other."""

import re

import pytest
import torch

from lockstep.model.evidence.tables import with_known_answers
from lockstep.model.kernels.selector import choose_kernels
from lockstep.model.quantization.formats import HostWeight
from tests.gpu.gpus import DEVICE, needs_device, needs_gpu
from tests.support.kernel_contract import ROWWISE_OPERATIONS, KernelContract
from tests.support.operands import experts, normal
from tests.support.weight_formats import FORMATS, random_weight

pytestmark = needs_device

GEMMS = [name for name in ROWWISE_OPERATIONS if re.search("linear|swiglu|ReLU|gemm|experts", name)]


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
def ops(request):
    return choose_kernels("triton", torch.device(DEVICE, 0), request.param, 1)


def assert_both_shapes_agree(ops, run):
    ops.gemms.small_batch_rows = 0
    large = run()
    ops.gemms.small_batch_rows = 1000
    assert run().view(torch.uint8).equal(large.view(torch.uint8))


@pytest.mark.parametrize("weight_format", [None, *FORMATS.values()], ids=["plain", *FORMATS])
def test_both_gemm_shapes_give_the_same_bits_and_known_answers(ops, weight_format):
    # These inputs take more steps of K than the deepest pipeline holds.
    if weight_format:
        weight = random_weight(128, 2048, weight_format)
    else:
        weight = HostWeight.plain(normal(128, 2048, seed=1))
    wrong = torch.zeros(1, dtype=torch.int64, device=ops.device)
    packed = with_known_answers(ops.pack(weight), ops.dtype, wrong)
    x = normal(17, 2048).to(ops.device, ops.dtype)
    assert_both_shapes_agree(
        ops, lambda: torch.cat([ops.linear(x[:count], packed) for count in (1, 16, 17)])
    )
    assert packed.known.answers[..., 1].all() and not wrong


@pytest.mark.parametrize("num_rows", [1, 16, 50])
@pytest.mark.parametrize("name", GEMMS)
def test_both_gemm_shapes_give_the_same_bits_in_every_operation(ops, name, num_rows):
    assert_both_shapes_agree(ops, lambda: ROWWISE_OPERATIONS[name](ops, slice(num_rows)))


@needs_gpu
def test_both_gemm_shapes_give_the_same_bits_for_experts_of_a_real_size(ops):
    assert_both_shapes_agree(
        ops, lambda: experts(ops, slice(9), hidden_size=2048, intermediate_size=768)
    )


@needs_gpu
class TestKernels(KernelContract):
    sums_bytes = False
