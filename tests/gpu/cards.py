"""Starts ranks on every card there is, or two on the only one."""

import sys

import torch

from tests.support.processes import torchrun

CARDS = torch.cuda.device_count()
RANKS = min(max(CARDS, 2), 8)  # The tiny GLM has eight experts.


def python_on_cards():
    if CARDS > 1:
        return [*torchrun(RANKS), "--no-python", "--", sys.executable]
    # NCCL refuses two ranks on one card of one host, so each poses as a host of its own.
    pose = "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 NCCL_HOSTID=host$RANK"
    loopback = "NCCL_SOCKET_IFNAME=lo GLOO_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1"
    script = f'export {pose} {loopback}; exec "$@"'
    return [*torchrun(RANKS), "--no-python", "--", "sh", "-c", script, "sh", sys.executable]
