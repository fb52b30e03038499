"""Several real ranks in one process, as greenlets, so that a test can reach into each of them."""

import random
from functools import partial
from unittest.mock import patch

import torch
from msgspec.structs import replace

from lockstep.collectives.group import Group
from lockstep.collectives.rank_info import RankInfo
from lockstep.ranks.preflight.available import measure_memory
from lockstep.ranks.startup import startup
from tests.simulation.network import InMemory, Network
from tests.support.graphs import Replayed
from tests.support.rig import Rig, varied


def _share_of_this_process(device, ranks, *arguments, **options):
    """The ranks are all in the test's process, whose memory must not count once for each."""
    memory = measure_memory(device, ranks, *arguments, **options)
    return replace(memory, process=memory.process // ranks)


class Cluster:
    """A `Rig` for each rank, set up for a variation if one is given.

    Other keyword arguments are fields of `Options`.
    """

    def __init__(self, folder, ranks=3, variation=None, **options):
        self._network = Network(ranks, random.Random(0))
        self.rigs = [None] * ranks
        options = {"max_seq_len": 128, "max_batch_size": 6, "threads": 1} | options
        new_rig = partial(varied, variation=variation) if variation else Rig

        def load(rank):
            group = Group(rank, ranks, InMemory(self._network, rank) if ranks > 1 else None)
            place = {"rank_info": RankInfo(rank, ranks, rank, ranks), "group": group}
            self.rigs[rank] = new_rig(folder, shared_memory=False, **place, **options)

        with patch.object(startup, "measure_memory", _share_of_this_process):
            self.on_all_ranks(load)
        self.engine = self.rigs[0].engine

    def decoder(self, rank):
        return self.rigs[rank].executor.runner.decoder

    def run(self, requests):
        """Return rank 0's answers, by request id."""
        answers = {}
        self.on_all_ranks(lambda rank: answers.update(self.rigs[rank].run(requests)))
        return answers

    def use_graphs(self):
        """Run the steps from now on in imitated CUDA graphs."""

        def capture(rank):
            rig = self.rigs[rank]
            eager, drafts = rig.executor.runner, rig.plan.sizes.inputs.max_drafts
            rig.use(Replayed(eager.group, eager.decoder, eager.scheduler_config, drafts))
            rig.executor.runner.replays = 0

        self.on_all_ranks(capture)

    def bits(self, requests):
        return {name: answer.bits() for name, answer in self.run(requests).items()}

    @torch.inference_mode()  # Here too, since the ranks leave it in another order than they enter.
    def on_all_ranks(self, function):
        ranks = range(len(self.rigs))
        self._network.run([lambda rank=rank: function(rank) for rank in ranks])
