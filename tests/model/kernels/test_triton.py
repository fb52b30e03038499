"""Runs the real Triton kernels on a CPU, through Triton's interpreter."""

from functools import partial

import pytest
import torch

from model.kernels.reference.ops import TorchKernels
from model.kernels.selector import choose_kernels
from scheduler.request import Request
from tests.support import latent_operands, operands
from tests.support.checkpoints import assert_agrees
from tests.support.kernel_contract import KernelContract, assert_close
from tests.support.rig import Rig, prompt
from tests.support.selection import needs

pytest.importorskip("triton", minversion="3.7")
pytestmark = [
    pytest.mark.slow,
    needs("a machine without a GPU", not torch.cuda.is_available()),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
CPU = torch.device("cpu")


class TestInterpreted(KernelContract):
    # The interpreter is slow, so these sizes only just reach a second row tile and key segment.
    num_rows = 67
    row_slices = ((60, 7),)
    chunk_sizes = ()
    long_context = 300
    mla_context = 30
    recurrent_sizes = (1, 12, 2, 17)
    num_draws = 3
    flips = 1
    sums_bytes = False

    @pytest.fixture
    def ops(self):
        return choose_kernels("triton", CPU, torch.float32, 1)


@pytest.mark.parametrize(
    "run",
    [
        partial(operands.linear, rows=slice(9), in_features=96, formats=(8, 0, 4)),
        partial(operands.experts, rows=slice(9)),
        partial(operands.add_norm, rows=slice(9)),
        partial(operands.attention, heads=operands.ATTENTION_CONFIGS[0], block_size=16, chunk=70),
        partial(latent_operands.compressed_attention, chunk=9, length=9, ratio=4),
    ],
)
def test_bfloat16_agrees_too(run):
    ops = choose_kernels("triton", CPU, torch.bfloat16, 1)
    assert_close(ops, run(ops), run(TorchKernels(CPU, torch.bfloat16)))


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param("qwen", "snapshot", marks=pytest.mark.extended),
        pytest.param("v3", "snapshot", marks=pytest.mark.extended),
        ("v4", "replay"),
    ],
)
def test_a_whole_model_with_drafts_agrees_with_transformers(request, name, mode):
    folder, requests = request.getfixturevalue(name), [Request("r", prompt(3), 4)]
    options = {"speculative": "mtp", "num_drafts": 1, "ssm_rollback_mode": mode, "max_seq_len": 16}
    assert_agrees(folder, requests, Rig(folder, kernels="triton", **options).run(requests), 2e-4)
