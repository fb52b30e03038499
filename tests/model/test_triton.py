"""The real Triton kernels, through Triton's interpreter."""

import pytest
import torch

from model.kernels.choose import choose_kernels
from scheduler.request import Request
from tests.support.checkpoints import assert_agrees
from tests.support.kernel_contract import KernelContract
from tests.support.rig import Rig, prompt

pytest.importorskip("triton", minversion="3.7")
pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs them on the card"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


class TestInterpreted(KernelContract):
    # The interpreter is slow: these only just reach a second tile of rows and a second segment.
    rows = 67
    slices = ((60, 7),)
    chunks = ()
    long = 300
    latent = 30
    recurrence = (1, 12, 2, 17)

    @pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
    def ops(self, request):
        return choose_kernels("triton", torch.device("cpu"), request.param, 1)


@pytest.mark.parametrize(
    ("name", "mode"), [("qwen", "snapshot"), ("v3", "snapshot"), ("v4", "replay")]
)
def test_a_whole_model_with_drafts_agrees_with_transformers(request, name, mode):
    folder, requests = request.getfixturevalue(name), [Request("r", prompt(3), 4)]
    options = {"speculative": "mtp", "num_drafts": 1, "ssm_rollback_mode": mode, "max_seq_len": 16}
    assert_agrees(folder, requests, Rig(folder, kernels="triton", **options).run(requests), 2e-4)
