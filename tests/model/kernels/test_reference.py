"""Tests the reference back end's scan against the recurrence taken one row at a time."""

import pytest
import torch

from lockstep.model.kernels.reference.ops import TorchKernels
from tests.support import recurrent_contract as contract


@pytest.mark.parametrize("fp16_state", [False, True])
@pytest.mark.parametrize("mamba", [False, True])
def test_the_chunked_scan_follows_the_recurrence(mamba, fp16_state):
    ops = TorchKernels(torch.device("cpu"), torch.float32)
    x = contract.inputs_of(layer := contract.layer_of(ops, mamba, (2, 20, 4, 37)))
    out = contract.Scan(ops, layer, x, fp16_state, replay=mamba).run(contract.IN_PIECES)
    contract.assert_follows_the_oracle(out, layer, x, fp16_state)
