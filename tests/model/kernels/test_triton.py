"""Runs the real Triton kernels on a CPU, through Triton's interpreter."""

from functools import partial

import pytest
import torch

from lockstep.model.kernels.reference.ops import TorchKernels
from lockstep.model.kernels.selector import choose_kernels
from lockstep.scheduler.request import Request
from tests.support import latent_operands, operands
from tests.support.checkpoints import assert_agrees
from tests.support.damaged_caches import assert_each_cache_is_checked
from tests.support.kernel_contract import assert_close
from tests.support.rig import Rig, prompt
from tests.support.sanitizer import sanitized
from tests.support.selection import needs
from tests.support.triton_contract import TritonContract

pytestmark = [
    pytest.mark.slow,
    needs("a machine without a GPU", not torch.cuda.is_available()),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def sanitizer():
    with sanitized():
        yield


class TestInterpreted(TritonContract):
    # The interpreter is slow, so these sizes only just reach a second row tile and key segment.
    # The slice takes the smallest GEMM shape, and the whole batch a larger one.
    num_rows = 67
    row_slices = ((60, 7),)
    chunk_sizes = ()
    long_context = 300
    mla_context = 30
    recurrent_sizes = ((1, 20, 2, 17),)
    tries_every_cut = False
    num_draws = 3
    flips = 1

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
    [("qwen", "snapshot"), ("v3", "snapshot"), ("v4", "replay")],
)
def test_a_whole_model_with_drafts_agrees_with_transformers(request, name, mode):
    folder, requests = request.getfixturevalue(name), [Request("r", prompt(3), 4)]
    options = {"speculative": "mtp", "num_drafts": 1, "ssm_rollback_mode": mode, "max_seq_len": 16}
    assert_agrees(folder, requests, Rig(folder, kernels="triton", **options).run(requests), 2e-4)


@pytest.mark.parametrize("family", ["glm5_next_text", "hy_v4", "mimo_v2_flash", "mistral4"])
def test_the_newer_kinds_of_layer_agree_with_transformers(tiny_of, family):
    folder, requests = tiny_of(family), [Request("r", prompt(4), 1)]
    rig = Rig(folder, kernels="triton", speculative="off", max_seq_len=16)
    assert_agrees(folder, requests, rig.run(requests), 4e-4)


@pytest.mark.parametrize(
    ("family", "layers", "options"),
    [
        ("gpt_oss", 2, {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}),
        ("qwen3_next", 1, {"ssm_h_dtype": "f16-pool"}),
        ("deepseek_v3", 1, {}),
        ("deepseek_v4", 2, {}),
    ],
)
def test_caches_and_states_are_checked(tiny_of, family, layers, options):
    plain = {"enable_prefix_caching": False, "async_scheduling": False, "max_seq_len": 64}
    assert_each_cache_is_checked(
        Rig(tiny_of(family), kernels="triton", **plain, **options), 4, layers
    )
