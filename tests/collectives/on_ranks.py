"""Run under torchrun by test_transports.py."""

import sys
import time
from unittest.mock import patch

import numpy as np
import torch

from lockstep.collectives.group import Group
from lockstep.collectives.order import CollectiveError, Kind, Phase
from lockstep.collectives.rank_info import RankInfo
from lockstep.collectives.rendezvous import rendezvous, upgrade_transports
from lockstep.collectives.transports.nccl import Nccl
from lockstep.model.kernels.reference.evidence import sent_words
from lockstep.ranks.crosscheck.exchange import CrossCheck
from lockstep.ranks.crosscheck.results import ResultLayout, ResultShape
from lockstep.ranks.tracing.flight_recorder import FlightRecorder
from tests.support.operands import entry, rows_of
from tests.support.processes import report

rank_info = RankInfo.from_environment()
rank, world_size = rank_info.rank, rank_info.world_size
group = rendezvous(rank_info)
upgrade_transports(group, sys.argv[1] == "shm")
group.set_timeout(30)
assert group.host.name == sys.argv[1]

for size in (0, 5, 20_000, 700_000):
    messages = [bytes([r + 1, 7, r]) * (size * r // 3) for r in range(world_size)]
    assert group.all_gather_bytes(messages[rank]) == messages
    assert group.broadcast(messages[-1] if rank == 0 else b"") == messages[-1]
for count in (1, 1000, 100_000):
    parts = torch.arange(world_size * count, dtype=torch.float64).view(world_size, count, 1)
    before = group.sent_words
    assert group.all_reduce(parts[rank].clone()).equal(parts.sum(0))
    if before is not None:
        assert (group.sent_words - before - int(sent_words(parts[rank]).sum())) % 2**64 == 0
    assert group.all_gather(parts[rank].float()).equal(parts.float())


def check_all_to_all(group):
    for counts in ([2, 0, 1], [0, 30_000, 50_001]):
        sent = torch.arange(world_size * sum(counts) * 3).view(world_size, -1, 3)
        expected = sent.split(counts, 1)[rank]
        assert group.all_to_all(sent[rank], counts, Kind.SCATTER).equal(expected)


def check_attention_groups(group, num_groups):
    group.divide(num_groups)
    for count in (1, 5, 40_001):
        rows = torch.arange(num_groups * count * 3, dtype=torch.float64).view(-1, 3)
        assert group.gather_rows(group.own_rows(rows)).equal(rows)
        with group.overlapped():
            group.reduce_scatter(sums := rows * (rank + 1))
        assert group.own_rows(sums).equal(group.own_rows(rows) * sum(range(world_size + 1)))


groups = [group]
if sys.argv[1] == "gloo":  # The NCCL transport's calls to torch are tried with Gloo behind them.
    groups.append(Group(rank, world_size, group.host))
    with patch("torch.distributed.new_group", lambda **options: None):
        groups[1].tensors = Nccl(torch.device("cpu"), 30, on_loopback=True, tp_size=1)
for each in groups:
    check_all_to_all(each)
    check_attention_groups(each, world_size)


def error_of(action):
    try:
        action()
    except CollectiveError as error:
        return str(error)


odd = rank == world_size - 1
group.begin(7)
group.enter(Phase.PROPOSE if odd else Phase.VERIFY)
errors = {"phase": error_of(lambda: group.all_reduce(torch.zeros(4, dtype=torch.float64)))}
group.enter(Phase.VERIFY)
errors["size"] = error_of(
    lambda: group.all_reduce(torch.zeros(90_000 if odd else 4, dtype=torch.float64))
)
errors["kind"] = error_of(lambda: group.all_gather_bytes(b"") if odd else group.broadcast(b""))

# Tensors that travel without a tag, as over NCCL, leave only the digest to notice.
untagged = Group(rank, world_size, group.host)
untagged.tensors = None
untagged.begin(8)
untagged.enter(Phase.VERIFY)
untagged.all_reduce(torch.zeros(2 if odd else 1, dtype=torch.float64))
untagged.enter(Phase.VERDICT)
rows = rows_of([entry(0, [0], [0], 16)], 1, step=8)
layout = ResultLayout(rows.plan, ResultShape(1, 1, 1, 0))
errors["digest"] = error_of(
    lambda: CrossCheck(untagged, FlightRecorder(), print).exchange(
        rows, layout, np.zeros(layout.size, np.int64), {}, None
    )
)

group.set_timeout(1)
if odd:
    time.sleep(3)
else:
    errors["late"] = error_of(lambda: group.all_gather_bytes(b""))
report(rank=rank, errors=errors)
