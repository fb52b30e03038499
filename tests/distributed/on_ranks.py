"""Run under torchrun. Arguments: a transport, then each run as FOLDER:DTYPE:VARIATION and
any options as :NAME=VALUE."""

import os
import sys

from lockstep import logs
from lockstep.collectives.group import Group
from lockstep.collectives.rank_info import RankInfo
from lockstep.collectives.rendezvous import rendezvous, upgrade_transports
from tests.support.processes import report
from tests.support.rig import varied, workload


def busiest(rig):
    decoder = rig.executor.runner.decoder
    pairs = zip(decoder.moes, decoder.expert_load.tolist(), strict=True)
    return sum(max(moe.dispatcher.rows_by_rank(load)) for moe, load in pairs)


logs.configure(logs.LogSettings("warning"))
transport, *runs = sys.argv[1:]
device = "cuda" if transport == "nccl" else "cpu"
rank_info = RankInfo.from_environment()
joined = rendezvous(rank_info)
upgrade_transports(joined, shared_memory=transport == "shm")
rigs = []  # A communicator must outlive the graphs that use it.
for run in runs:
    group = Group(rank_info.rank, rank_info.world_size, joined.host)
    options = {"rank_info": rank_info, "group": group, "shared_memory": False, "device": device}
    parts = run.split(":")
    for name, value in (part.split("=") for part in parts[3:]):
        options[name] = int(value) if value.isdigit() else value
    rigs.append(rig := varied(*parts[:3], **options))
    bits = rig.bits(workload())
    if rank_info.rank == 0:
        report(run=run, bits=bits, transport=group.tensors.name, busiest=busiest(rig))
os._exit(0)
