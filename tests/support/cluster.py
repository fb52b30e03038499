"""Several real ranks in one process, as greenlets, so that a test can reach into each of them."""

import random

import torch

from collectives.group import Group
from collectives.rank_info import RankInfo
from tests.simulation.network import InMemory, Network
from tests.support.rig import Rig


class Cluster:
    """A `Rig` for each rank. Keyword arguments are fields of `Options`."""

    def __init__(self, folder, ranks=3, **options):
        self._network = Network(ranks, random.Random(0))
        self.rigs = [None] * ranks
        options = {"max_seq_len": 128, "max_batch_size": 6, "threads": 1} | options

        def load(rank):
            group = Group(rank, ranks, InMemory(self._network, rank) if ranks > 1 else None)
            rank_info = RankInfo(rank, ranks, rank, ranks)
            self.rigs[rank] = Rig(folder, rank_info, group, shared_memory=False, **options)

        self._on_all_ranks(load)
        self.engine = self.rigs[0].engine

    def decoder(self, rank):
        return self.rigs[rank].executor.runner.decoder

    def run(self, requests):
        """Return rank 0's answers, by request id."""
        answers = {}
        self._on_all_ranks(lambda rank: answers.update(self.rigs[rank].run(requests)))
        return answers

    @torch.inference_mode()  # Here too, since the ranks leave it in another order than they enter.
    def _on_all_ranks(self, function):
        ranks = range(len(self.rigs))
        self._network.run([lambda rank=rank: function(rank) for rank in ranks])
