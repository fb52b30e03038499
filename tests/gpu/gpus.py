"""The device that these tests run on, and ranks on every GPU there is, or two on the only one.

With GPU_TESTS_DEVICE=cpu the tests that need nothing of CUDA run on the CPU, to check their code.
"""

import os
import sys

import torch

from tests.support.processes import torchrun
from tests.support.selection import needs

NUM_GPUS = torch.cuda.device_count()
DEVICE = os.environ.get("GPU_TESTS_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
needs_gpu = needs("a GPU", NUM_GPUS and ON_GPU)
needs_device = needs("a GPU", NUM_GPUS or not ON_GPU)
RANKS = min(max(NUM_GPUS, 2), 8)  # The tiny GLM has eight experts.


def python_on_gpus():
    if NUM_GPUS > 1:
        return [*torchrun(RANKS), "--no-python", "--", sys.executable]
    # NCCL refuses two ranks on one GPU of one host, so each poses as a host of its own.
    pose = "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 NCCL_HOSTID=host$RANK"
    loopback = "NCCL_SOCKET_IFNAME=lo GLOO_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1"
    script = f'export {pose} {loopback}; exec "$@"'
    return [*torchrun(RANKS), "--no-python", "--", "sh", "-c", script, "sh", sys.executable]
