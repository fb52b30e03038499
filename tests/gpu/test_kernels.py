"""Each Triton kernel against the reference, and the GEMM shapes against each other."""

import re

import pytest
import torch

from lockstep.model.kernels.gpu.gemm_shapes import MEDIUM
from lockstep.model.kernels.gpu.gemms import EXPERT_SHAPES, PLAIN_SHAPES
from lockstep.model.kernels.selector import choose_kernels
from tests.gpu.gpus import DEVICE, needs_device, needs_gpu
from tests.support import latent_operands
from tests.support.kernel_contract import ROWWISE_OPERATIONS, assert_close
from tests.support.operands import experts
from tests.support.triton_contract import TritonContract, in_each_shape

pytestmark = needs_device

GEMMS = [name for name in ROWWISE_OPERATIONS if re.search("linear|swiglu|ReLU|gemm|experts", name)]


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
def ops(request):
    return choose_kernels("triton", torch.device(DEVICE, 0), request.param, 1)


@pytest.mark.parametrize("num_rows", [1, 16, 50])
@pytest.mark.parametrize("name", GEMMS)
def test_all_gemm_shapes_give_the_same_bits_in_every_operation(ops, name, num_rows):
    shapes = (MEDIUM, *(EXPERT_SHAPES if "experts" in name else PLAIN_SHAPES))
    in_each_shape(ops, shapes, lambda: ROWWISE_OPERATIONS[name](ops, slice(num_rows)))


@needs_gpu
class TestKernels(TritonContract):
    def test_all_gemm_shapes_give_the_same_bits_for_experts_of_a_real_size(self, ops):
        sizes = {"hidden_size": 2048, "intermediate_size": 768}
        in_each_shape(ops, (MEDIUM, *EXPERT_SHAPES), lambda: experts(ops, slice(9), **sizes))

    def test_latent_attention_of_a_real_size_agrees_and_ignores_chunks(self, ops, reference):
        """On Hopper this takes 64 heads at once. The last chunk's two rows are split."""
        sizes = {"length": 1100, "heads": 128, "dim": 576, "value_dim": 512}
        whole = latent_operands.mla_attention(ops, 1100, **sizes)
        assert_close(ops, whole, latent_operands.mla_attention(reference, 1100, **sizes))
        assert latent_operands.mla_attention(ops, 549, **sizes).equal(whole)
