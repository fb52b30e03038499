"""Run under torchrun by test_same_bits.py: TRANSPORT, then FOLDER:DTYPE:VARIATION for each run."""

import sys

import torch

from collectives.group import Group
from collectives.join import Placement, join, upgrade
from tests.support.processes import report
from tests.support.rig import varied, workload

placement = Placement.from_environment()
joined = join(placement)
upgrade(joined, torch.device("cpu"), sys.argv[1] == "shm", 60)
for run in sys.argv[2:]:
    group = Group(placement.rank, placement.world, joined.host)
    rig = varied(*run.split(":"), placement=placement, group=group, shared_memory=False)
    bits = rig.bits(workload())
    if rig.leads:
        report(run=run, bits=bits, transport=group.tensors.name)
