"""The real Triton kernels, through Triton's interpreter."""

import pytest
import torch

from model.kernels.choose import choose_kernels
from tests.support.kernel_contract import KernelContract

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
